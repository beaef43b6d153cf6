"""Spreads the learner over several ranks."""
