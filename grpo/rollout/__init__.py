"""Turns prompts into scored groups, and holds those until the learner takes them."""
