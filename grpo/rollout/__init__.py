"""From prompts to scored groups, and the buffer that holds them for the learner."""
