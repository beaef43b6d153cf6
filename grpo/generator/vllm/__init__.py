"""Samples with vLLM servers, which the run either starts and owns, or attaches to."""
