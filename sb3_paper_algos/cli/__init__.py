"""Argument parsing and printing for the ``sb3-paper`` command."""
