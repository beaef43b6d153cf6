"""A class of tools that makes its own problems: products that a small model gets right only with the tool."""

import random
import re


class Calculator:
    def reset(self):
        a, b = random.randint(100, 999), random.randint(100, 999)
        self.product = a * b
        return f"What is {a} * {b}?"

    def multiply(self, a: int, b: int) -> int:
        """Multiplies two numbers."""
        return a * b


def right(completions, environments):
    """Gives 1 if the last number of the model's last turn is the product."""
    numbers = [re.findall(r"\d+", turns[-1]["content"].replace(",", "")) for turns in completions]
    return [float(said[-1:] == [str(one.product)]) for said, one in zip(numbers, environments, strict=True)]
