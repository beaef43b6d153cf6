"""TRL's GRPOTrainer on the same work as ours. It runs in TRL's own environment, and prints a JSON line a step."""

import argparse
import json
import re
import tempfile
import time
from pathlib import Path

from datasets import Dataset
from dense_reward import dense
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

EOS = 2  # SmolLM2's


def right_and_in_time(completions, completion_ids, answer, **_):
    numbers = [re.findall(r"-?\d+(?:\.\d+)?", completion[0]["content"]) for completion in completions]
    return [
        float(ids[-1] == EOS and bool(found) and float(found[-1]) == float(gold))
        for found, ids, gold in zip(numbers, completion_ids, answer, strict=True)
    ]


class Report(TrainerCallback):
    def on_train_begin(self, *_, **__):
        self.last = time.monotonic()

    def on_log(self, *_, logs, **__):
        if "reward" in logs:
            seconds, self.last = time.monotonic() - self.last, time.monotonic()
            tokens = 32 * logs["completions/mean_length"]
            print("STEP", json.dumps({"step_seconds": seconds, "reward": logs["reward"], "trained_tokens": tokens}))


parser = argparse.ArgumentParser()
parser.add_argument("work", choices=["reference", "quickstart"])
parser.add_argument("data", type=Path)
parser.add_argument("variant", help="DTYPE:MICRO_BATCH, where DTYPE is bfloat16, autocast or float32")
parser.add_argument("seed", type=int)
options = parser.parse_args()
dtype, micro_batch = options.variant.split(":")
reference = options.work == "reference"
rows = [json.loads(line) for line in options.data.read_text().splitlines()]
chats = [
    {"prompt": [{"role": "user", "content": row["question" if reference else "prompt"]}], "answer": row["answer"]}
    for row in rows
]
with tempfile.TemporaryDirectory() as folder:
    config = GRPOConfig(
        folder,
        use_cpu=True,
        bf16=dtype == "autocast",
        model_init_kwargs={"dtype": "bfloat16" if dtype == "bfloat16" else "float32"},
        gradient_checkpointing=False,
        per_device_train_batch_size=int(micro_batch),
        gradient_accumulation_steps=32 // int(micro_batch),
        num_generations=8,
        max_completion_length=64 if reference else 16,
        learning_rate=1e-6 if reference else 1e-5,
        lr_scheduler_type="constant",
        epsilon_high=0.28,
        beta=0,
        max_steps=1000,
        seed=options.seed,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
        logging_steps=1,
    )
    GRPOTrainer(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        reward_funcs=dense if reference else right_and_in_time,
        args=config,
        train_dataset=Dataset.from_list(chats),
        callbacks=[Report()],
    ).train()
