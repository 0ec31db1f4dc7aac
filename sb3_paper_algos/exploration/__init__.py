"""Schedules in absolute steps, action selection and noise."""
