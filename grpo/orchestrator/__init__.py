"""Builds a run's parts, drives its loop, and starts and ends it."""
