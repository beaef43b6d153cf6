"""Implements `grpo status`: `one_run.py` describes a run, and `comparison.py` puts several side by side."""
