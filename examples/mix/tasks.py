"""The code of two tasks: a reward for one that has data, and a class that makes its own problems."""

import random
import re


def last_word(completions, answer):
    """Gives 1 to a reply that ends with the row's answer."""
    replies = [re.findall(r"[a-z]+", turns[-1]["content"].lower()) for turns in completions]
    return [float(words[-1:] == [wanted]) for words, wanted in zip(replies, answer, strict=True)]


class Sums:
    def reset(self):
        a, b = random.randint(0, 9), random.randint(0, 9)
        self.total = a + b
        return f"What is {a} + {b}?"

    def step(self, text):
        return None, float(re.findall(r"\d+", text)[-1:] == [str(self.total)]), True
