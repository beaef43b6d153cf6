"""Plays the ready-made environments of other libraries: OpenEnv's servers, and those of `verifiers`."""
