"""Loads, streams and saves Hugging Face models, for the learner and the embedded generator alike."""
