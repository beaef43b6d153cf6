"""TRL's GRPOTrainer on the same work as ours. It runs in TRL's own environment, and prints a JSON line a step."""

import argparse
import csv
import json
import os
import tempfile
import time
from pathlib import Path
from statistics import fmean

import torch
import yaml
from datasets import Dataset
from peer_rewards import dense, is_the_label
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

EPISODES = 32  # in a step


class Report(TrainerCallback):
    """Prints each step's time, which leaves out that of the evaluations."""

    def on_train_begin(self, *_, model, processing_class, **__):
        if options.work == "snips":  # it should equal our own evaluation of the start
            print("\nSTART", json.dumps({"step": 0, "score": held_out_accuracy(model, processing_class)}))
        self.last = time.monotonic()

    def on_log(self, _, state, __, *, logs, model, processing_class, **___):
        if "reward" not in logs:
            return
        line = {"step": state.global_step, "step_seconds": time.monotonic() - self.last}
        line["trained_tokens"] = EPISODES * logs["completions/mean_length"]
        if options.work == "snips" and state.global_step % options.every == 0:
            line["score"] = held_out_accuracy(model, processing_class)
        print("\nSTEP", json.dumps(line))
        self.last = time.monotonic()


@torch.no_grad()
def held_out_accuracy(model, tokenizer):
    """Greedy decoding gives a label if each of the label's tokens is the likeliest. That takes one forward pass."""
    rows = snips_rows("validate.csv")[: options.held_out]
    render = tokenizer.apply_chat_template
    prompts = [render(row["prompt"], add_generation_prompt=True, return_dict=False) for row in rows]
    labels = [[*tokenizer.encode(row["intent"], add_special_tokens=False), tokenizer.eos_token_id] for row in rows]
    shared = os.path.commonprefix(prompts)
    cache = model.model(torch.tensor([shared]), use_cache=True).past_key_values
    cache.batch_repeat_interleave(len(rows))
    rests = [torch.tensor(prompt[len(shared) :] + label[:-1]) for prompt, label in zip(prompts, labels, strict=True)]
    padded = torch.nn.utils.rnn.pad_sequence(rests, batch_first=True)
    states = model.model(padded, past_key_values=cache, use_cache=True).last_hidden_state
    predictors = [row[: len(rest)][-len(label) :] for row, rest, label in zip(states, rests, labels, strict=True)]
    likeliest = model.lm_head(torch.cat(predictors)).argmax(1).split([len(label) for label in labels])
    return fmean(tokens.tolist() == label for tokens, label in zip(likeliest, labels, strict=True))


def snips_rows(name):
    system = {"role": "system", "content": ours["data"]["system_prompt"]}
    with (options.data / name).open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return [{"prompt": [system, {"role": "user", "content": row["text"]}], "intent": row["intent"]} for row in rows]


def gsm8k_rows():
    rows = [json.loads(line) for line in options.data.read_text().splitlines()]
    return [{"prompt": [{"role": "user", "content": row["question"]}]} for row in rows]


parser = argparse.ArgumentParser()
parser.add_argument("work", choices=["reference", "snips"])
parser.add_argument("data", type=Path)
parser.add_argument("variant", help="DTYPE:MICRO_BATCH:ATTENTION, as in bfloat16:8:eager; autocast is a DTYPE too")
parser.add_argument("--model")
parser.add_argument("--lr", type=float, default=1e-6)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--held-out", type=int)
parser.add_argument("--every", type=int)
options = parser.parse_args()
ours = yaml.safe_load(Path(__file__).with_name(f"{options.work}.yaml").read_text())
dtype, micro_batch, attention = options.variant.split(":")
with tempfile.TemporaryDirectory() as folder:
    config = GRPOConfig(
        folder,
        use_cpu=True,
        bf16=dtype == "autocast",
        model_init_kwargs={
            "dtype": "bfloat16" if dtype == "bfloat16" else "float32",
            "attn_implementation": attention,
        },
        gradient_checkpointing=False,
        per_device_train_batch_size=int(micro_batch),
        gradient_accumulation_steps=EPISODES // int(micro_batch),
        num_generations=ours["rollout"]["group_size"],
        max_completion_length=ours["rollout"]["max_new_tokens"],
        learning_rate=options.lr,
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
        options.model or ours["model"]["name"],
        reward_funcs=dense if options.work == "reference" else is_the_label,
        args=config,
        train_dataset=Dataset.from_list(gsm8k_rows() if options.work == "reference" else snips_rows("train.csv")),
        callbacks=[Report()],
    ).train()
