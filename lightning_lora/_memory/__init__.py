"""Estimating a run's memory."""
