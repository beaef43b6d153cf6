"""Holds a module for each subcommand, and in on_config.py what those that take a config have in common."""
