"""Plays episodes of several turns with the users' environments and tools."""
