"""Measures what the sandbox adds to a program, and checks `python_tests` against a data set's own solutions.

The data is HumanEval's or MBPP's JSONL file, which may be gzipped.
"""

import argparse
import gzip
import json
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import grpo
from grpo.rewards import python_tests

PROGRAM = "def f(x):\n    return 2 * x\n"
ASSERT = "assert f(2) == 4"
PYTEST = "def test_it():\n    assert f(2) == 4"


def bare(*command):
    subprocess.run(command, check=True, capture_output=True, timeout=60)


def graded(program, tests):
    assert python_tests([program], tests=[tests]) == [1]


def confined(*command):
    assert grpo.sandbox.run(command).returncode == 0


WAYS = {
    "`true`, bare": lambda: bare("true"),
    "`true`, by grpo.sandbox.run": lambda: confined("true"),
    "Python with an assert, bare": lambda: bare(sys.executable, "-c", PROGRAM + ASSERT),
    "Python with an assert, by grpo.sandbox.run": lambda: confined("python", "-c", PROGRAM + ASSERT),
    "Python with an assert, by python_tests": lambda: graded(PROGRAM, ASSERT),
    "one case of standard input, by python_tests": lambda: graded("print(input())", [{"input": "1", "output": "1"}]),
    "a test for pytest, by python_tests": lambda: graded(PROGRAM, PYTEST),
}


def print_times(rounds):
    times = {name: [] for name in WAYS}
    for _ in range(rounds + 1):  # in turns, so that a busy moment slows all alike
        for name, way in WAYS.items():
            began = time.perf_counter()
            way()
            times[name].append(time.perf_counter() - began)
    for name, (_first, *seconds) in times.items():
        print(f"{name}: {median(seconds) * 1000:.1f} ms")


def print_agreement(file):
    with (gzip.open if file.suffix == ".gz" else open)(file, "rt") as lines:
        rows = list(map(json.loads, lines))
    failed = []
    passed_empty = []
    for row in rows:
        columns = {name: [value] * 2 for name, value in row.items()}
        solution = row.get("canonical_solution") or row["code"]
        right, empty = python_tests([solution, "    pass"], column="test" if "test" in row else "test_list", **columns)
        if not right:
            failed.append(row["task_id"])
        if empty:
            passed_empty.append(row["task_id"])
    print(
        f"{len(rows) - len(failed)} of {len(rows)} solutions pass. Failed: {failed}. Passed when empty: {passed_empty}."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="*")
    parser.add_argument("--rounds", type=int, default=100)
    options = parser.parse_args()
    for data in options.data:
        print_agreement(data)
    print_times(options.rounds)
