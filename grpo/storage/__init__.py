"""Reads and writes the run folder and its checkpoints."""
