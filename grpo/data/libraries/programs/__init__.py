"""Holds programs that run by themselves, some in another Python. They import nothing of grpo's."""
