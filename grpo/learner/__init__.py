"""Turns training samples into gradients, and gradients into new weights."""
