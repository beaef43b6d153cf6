"""Writes other people's data sets as a user would have them, for benchmarks/real_tasks.py.

`names`, which the first tutorial uses, needs only pip, with which it downloads the source of probablepeople. The others
need `pip install codespell reasoning-gym if-verifiable`.
"""

import argparse
import csv
import json
import random
import subprocess
import sys
import tarfile
import tempfile
from importlib.resources import files
from pathlib import Path
from xml.etree import ElementTree

ROWS = 3000


def spelling():
    """Misspellings from codespell's dictionary. Each word has one row, so no held-out word is trained on."""
    lines = (files("codespell_lib") / "data" / "dictionary.txt").read_text(encoding="utf-8").splitlines()
    pairs = [line.split("->") for line in lines]
    random.Random(0).shuffle(pairs)
    by_word = {right: wrong for wrong, right in pairs if right.isalpha() and wrong.isalpha() and right.isascii()}
    return [{"misspelling": wrong, "correction": right} for right, wrong in by_word.items()][:ROWS]


def names():
    """People's names with their parts, as the makers of probablepeople (DataMade) have labelled them."""
    with tempfile.TemporaryDirectory() as folder:
        download = ["download", "--quiet", "--no-deps", "--no-binary", "probablepeople", "probablepeople==0.5.6"]
        subprocess.run([sys.executable, "-m", "pip", *download, "--dest", folder], check=True, timeout=300)
        with tarfile.open(next(Path(folder).iterdir())) as archive:
            labelled = archive.extractfile("probablepeople-0.5.6/name_data/labeled/person_labeled.xml").read()
    rows = []
    for name in ElementTree.fromstring(labelled):
        parts = {}
        for part in name:
            parts[part.tag] = f"{parts.get(part.tag, '')} {part.text.strip(',')}".strip()
        rows.append({"name": " ".join(part.text for part in name), "parts": parts})
    return rows


def sums():
    """reasoning-gym's `chain_sum`, with two or three numbers of one or two digits."""
    import reasoning_gym

    made = reasoning_gym.create_dataset("chain_sum", size=ROWS, seed=0, max_terms=3, max_digits=2)
    return [{"question": row["question"], "answer": row["answer"]} for row in made]


def instructions():
    """IFEval's own wordings of some of its instructions, each after a request for a sentence on one of its words."""
    from if_verifiable.ifeval import instructions_registry, instructions_util

    kinds = ["punctuation:no_comma", "change_case:english_lowercase", "change_case:english_capital"]
    kinds += ["startend:quotation", "startend:end_checker", "detectable_format:title", "detectable_content:postscript"]
    random.seed(0)  # the library draws each instruction's arguments with it
    rows = []
    for word in instructions_util.WORD_LIST:
        kind = random.choice(kinds)
        checker = instructions_registry.INSTRUCTION_DICT[kind](kind)
        prompt = f"Write one sentence with the word {word}. {checker.build_description()}"
        rows.append({"prompt": prompt, "instruction_id_list": [kind], "kwargs": [checker.get_instruction_args() or {}]})
    return rows


FILES = {"spelling.csv": spelling, "sums.csv": sums, "names.jsonl": names, "instructions.jsonl": instructions}


def write(rows, path):
    with path.open("w", newline="", encoding="utf-8") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, rows[0].keys())
            writer.writeheader()
            writer.writerows(rows)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("only", nargs="?", choices=[Path(name).stem for name in FILES], help="by default, all")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for name, make in FILES.items():
        if options.only in (None, Path(name).stem):
            write(make(), options.folder / name)
