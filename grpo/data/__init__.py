"""From users' files to prompts, in a seeded order."""
