"""A game: the model has to find a secret number, and each wrong guess earns a hint."""

import random
import re


class Guess:
    def __init__(self, highest):
        self.highest = highest

    def reset(self):
        """Returns the prompt. `random` is seeded, so all episodes of a group have the same secret."""
        self.secret = random.randint(1, self.highest)
        return f"Pick a number from 1 to {self.highest}. Say only the number."

    def step(self, text):
        """Gets the model's turn, and returns (observation, reward, done)."""
        numbers = re.findall(r"\d+", text)
        if len(numbers) != 1:
            return None, -0.5, True
        if (guess := int(numbers[0])) == self.secret:
            return None, 1.0, True
        return f"No. Pick a number {'above' if guess < self.secret else 'below'} {guess}.", 0.0, False
