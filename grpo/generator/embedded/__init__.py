"""The generator inside this process, on transformers."""
