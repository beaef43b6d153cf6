"""Runs the users' code in processes that can be killed, for rewards and environments alike."""
