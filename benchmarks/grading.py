"""Grades GSM8K's reference solutions against their own gold values and wrong ones, and reports the CPU time.

Run it as a script, so that PYTHONPATH decides which version of grpo it measures. Equal digests mean equal scores.
"""

import argparse
import hashlib
import json
import statistics
import sys
import time
from collections import Counter
from pathlib import Path

from grpo.rewards import last_number, math_answer

REPEATS = 3


def clear_caches():
    from sympy.core.cache import clear_cache

    clear_cache()
    for name, module in list(sys.modules.items()):
        if name.startswith(("grpo.rewards", "math_verify")):
            for value in vars(module).values():
                if hasattr(value, "cache_clear"):
                    value.cache_clear()


def spellings(solution):
    """Returns a solution as it is, with its result in a box, and with its result in a sentence."""
    steps, _, result = solution.rpartition("#### ")
    return {"as it is": solution, "boxed": f"{steps}$\\boxed{{{result}}}$", "prose": f"{steps}The answer is {result}."}


def measure(reward, completions, golds):
    """Returns the scores against the right and the wrong values, and the median of the seconds that both took."""
    wrong_golds = [str(int(gold.replace(",", "")) + 1) for gold in golds]
    seconds = []
    for _ in range(REPEATS):
        clear_caches()
        start = time.process_time()
        scores = reward(completions, golds), reward(completions, wrong_golds)
        seconds.append(time.process_time() - start)
    return *scores, statistics.median(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="JSONL files of GSM8K")
    lines = [line for file in parser.parse_args().files for line in file.read_text().splitlines()]
    solutions = [json.loads(line)["answer"] for line in lines]
    golds = [solution.rpartition("####")[2].strip() for solution in solutions]
    math_answer(["It is $1/2$."], ["0.5"])  # the imports are no part of grading
    for reward in (math_answer, last_number):
        for form in spellings(solutions[0]):
            right, wrong, seconds = measure(reward, [spellings(solution)[form] for solution in solutions], golds)
            digest = hashlib.sha256(repr((right, wrong)).encode()).hexdigest()[:8]
            counts = f"own gold {dict(Counter(right))}, wrong gold {dict(Counter(wrong))}"
            print(f"{reward.__name__}, {form}: {counts}, digest {digest}, {seconds:.3f} s")


if __name__ == "__main__":
    main()
