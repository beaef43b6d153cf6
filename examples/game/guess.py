"""A game: the model has two guesses at a secret number, with a hint between them. A near miss earns a part."""

import random
import re


class Guess:
    def __init__(self, highest):
        self.highest, self.has_guessed = highest, False

    def reset(self):
        """Returns the prompt. `random` is seeded, so all episodes of a group have the same secret."""
        self.secret = random.randint(1, self.highest)
        return f"Say a number from 1 to {self.highest}."

    def step(self, text):
        """Gets the model's turn, and returns (observation, reward, done)."""
        if not (numbers := re.findall(r"\d+", text)):
            return None, 0.0, True
        guess = int(numbers[-1])
        if guess == self.secret or self.has_guessed:
            return None, max(0.0, 1 - abs(guess - self.secret) / self.highest), True
        self.has_guessed = True
        low, high = (guess + 1, self.highest) if guess < self.secret else (1, min(guess - 1, self.highest))
        return f"No. Say a number from {low} to {high}.", 0.0, False
