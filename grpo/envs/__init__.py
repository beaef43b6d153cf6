"""Plays episodes. Only this package knows whether one is a single turn, a game with a class, or calls of tools."""
