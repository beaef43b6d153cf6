"""Samples completions, with vLLM or with transformers: token ids in, token ids and their log-probabilities out.

Nothing is imported here, since vLLM's workers pass through this package on the way to the plug-in.
"""
