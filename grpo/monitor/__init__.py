"""Computes a run's metrics and warnings, and shows them on the console."""
