"""Lets people watch and control a run, through the HTTP API, the dashboard, TensorBoard and Weights & Biases."""
