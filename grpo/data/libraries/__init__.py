"""Reads the problems that other libraries make: reasoning-gym and `verifiers`."""
