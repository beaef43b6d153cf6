"""Samples inside the learner's process, with transformers, for machines that have no vLLM."""
