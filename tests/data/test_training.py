"""Checks that each layout and each type of file trains, with no data setting but its path."""

import json

import pytest

from tests.data.samples import save
from tests.data.test_sources import CARD

REWARD = """
import json

def recorded(completion_ids, prompts, answer, level, log, **_):
    with open(log, "a") as file:
        for received in zip(prompts, answer, level):
            print(json.dumps(received), file=file)
    return [sum(ids) for ids in completion_ids]
"""
SUMS = [("3+4?", "7"), ("5+6?", "11"), ("0+0?", "00"), ("8+9?", "17")]


def user(text):
    return {"role": "user", "content": text}


LAYOUTS = {
    "a.jsonl.gz": lambda q, a: {"messages": [user(q), {"role": "assistant", "content": a}]},
    "a.json": lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]},
    "a.parquet": lambda q, a: {"prompt": [user(q)], "answer": "unused", "reward_model": {"ground_truth": a}},
    "a.csv": lambda q, a: {"Problem": q, "Solution": f"Not \\boxed{{1}}, but $\\boxed{{{a}}}$."},
    "*.tsv": lambda q, a: {"prompt": q, "answer": a},
    "hub": lambda q, a: {"question": q, "answer": f"Add them.\n#### {a}"},
}


@pytest.mark.parametrize("source", LAYOUTS)
def test_it_trains_and_the_reward_gets_each_prompt_with_its_own_gold_value(project, source):
    if source == "hub":
        save(project.folder / "hub" / "README.md", CARD.replace("name: main", "name: default"))
    name = {"hub": "hub/main/train-00000-of-00001.parquet", "*.tsv": "a.tsv"}.get(source, source)
    save(project.folder / name, [LAYOUTS[source](*pair) | {"level": str(row)} for row, pair in enumerate(SUMS)])
    save(project.folder / "reward.py", REWARD)
    log = project.folder / "received.jsonl"
    rewards = [{"use": "reward.py:recorded", "workers": 1, "args": {"log": str(log)}}]
    settings = {"data.train": source, "rewards": rewards, "learner.steps": 1, "learner.groups_per_step": len(SUMS)}
    assert project.train(settings).state == "finished"

    rows = [row for row in range(len(SUMS)) for _ in range(project.settings["rollout.group_size"])]
    received = sorted(map(json.loads, log.read_text().splitlines()), key=lambda arguments: arguments[2])
    assert received == [[[user(SUMS[row][0])], SUMS[row][1], str(row)] for row in rows]
    episodes = sorted(project.episodes, key=lambda episode: episode["prompt_id"])
    assert [(e["prompt_id"], e["prompt"], e["fate"]) for e in episodes] == [
        (row, [user(SUMS[row][0])], "trained") for row in rows
    ]
