"""Prints problems.csv: small word problems, each a sum or a difference."""

import csv
import random
import sys

NAMES = ["Ana", "Ben", "Kim", "Leo", "Mia", "Sam"]
THINGS = ["apples", "books", "coins", "pens", "shells"]

if __name__ == "__main__":
    chance, rows = random.Random(0), csv.writer(sys.stdout, lineterminator="\n")
    rows.writerow(["question", "answer"])
    for _ in range(120):
        less, more = sorted(chance.sample(range(2, 10), 2))
        verb, answer = chance.choice([("gets", more + less), ("loses", more - less)])
        name, things = chance.choice(NAMES), chance.choice(THINGS)
        rows.writerow([f"{name} has {more} {things} and {verb} {less}. How many does {name} have now?", answer])
