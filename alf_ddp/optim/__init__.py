"""Optimizers, schedules and target networks."""
