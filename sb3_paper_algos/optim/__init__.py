"""Optimizers, their update rules, the gradient step and target network updates."""
