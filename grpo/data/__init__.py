"""Reads the user's data files, turns their rows into prompts, and puts those in a seeded order."""
