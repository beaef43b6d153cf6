"""Prints tasks.jsonl: functions of one line, each with its tests."""

import json

KINDS = {
    "x plus {}": lambda x, n: x + n,
    "x minus {}": lambda x, n: x - n,
    "x times {}": lambda x, n: x * n,
    "x to the power of {}": lambda x, n: x**n,
    "the remainder of x divided by {}": lambda x, n: x % n,
    "the larger of x and {}": max,
    "the smaller of x and {}": min,
    "whether x is greater than {}": lambda x, n: x > n,
    "whether x is divisible by {}": lambda x, n: x % n == 0,
}

if __name__ == "__main__":
    for words, solution in KINDS.items():
        for n in range(2, 10):
            prompt = f"Write a Python function f(x) that returns {words.format(n)}."
            tests = [f"assert f({x}) == {solution(x, n)}" for x in (1, n, n + 1, 3 * n)]
            print(json.dumps({"prompt": prompt, "tests": tests}))
