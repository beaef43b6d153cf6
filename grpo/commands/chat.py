"""Runs `grpo chat`, in which a person tries a run's model, with the run's system prompt and sampling settings."""

import sys
import tempfile
from pathlib import Path
from typing import Any

from grpo.commands.export import export
from grpo.config.files import read_saved_config
from grpo.config.root import Config
from grpo.monitor.console import printable
from grpo.service.summary import status_of
from grpo.storage.paths import RunPaths
from grpo.types import Chat


def chat(run_dir: Path, step: str) -> None:
    paths, is_finished = RunPaths(run_dir), status_of(run_dir)["state"] == "finished"
    with tempfile.TemporaryDirectory(prefix="grpo-chat-") as scratch:
        folder = paths.model
        if not (step == "last" and is_finished and folder.exists()):
            export(run_dir, step, folder := Path(scratch))
        _converse(folder, read_saved_config(paths.config))


def _converse(folder: Path, config: Config) -> None:
    import torch
    import transformers

    from grpo.data.rendering import one_bos, render, with_system
    from grpo.model.hardware import compute_dtype
    from grpo.model.source import Source

    class Printer(transformers.TextStreamer):
        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            print(printable(text), end="\n" * stream_end, flush=True)

    source, device = Source.open(str(folder)), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model: Any = source.load(compute_dtype(config.model.dtype, device)).to(device)
    first_task = next(iter(config.by_task.values()))
    tokenizer = source.tokenizer
    data = first_task.data
    rollout = first_task.rollout
    model.generation_config = transformers.GenerationConfig(
        do_sample=True,
        temperature=config.eval.temperature or rollout.temperature,
        top_p=config.eval.top_p,
        top_k=config.eval.top_k or 0,
        max_new_tokens=rollout.max_new_tokens,
        stop_strings=rollout.stop or None,
        eos_token_id=sorted(source.stop_ids),
        pad_token_id=min(source.stop_ids),
    )
    messages: Chat = []
    is_chat, with_bos = bool(tokenizer.chat_template and data.use_chat_template), one_bos(tokenizer)
    print("Type a message. An empty line starts anew, and Ctrl-D ends.", file=sys.stderr)
    for line in iter(_next_line, ""):
        if not line.strip():
            messages = []
            continue
        earlier = messages if is_chat else []
        messages = with_system([*earlier, {"role": "user", "content": line.strip()}], data.system_prompt)
        plain = "\n\n".join(message["content"] for message in messages)
        text = render(tokenizer, messages, data.chat_template_args) if is_chat else plain
        ids = torch.tensor([with_bos(tokenizer.encode(text, add_special_tokens=False))], device=device)
        printer = Printer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        reply = model.generate(ids, attention_mask=torch.ones_like(ids), tokenizer=tokenizer, streamer=printer)
        messages.append(
            {"role": "assistant", "content": tokenizer.decode(reply[0, ids.shape[1] :], skip_special_tokens=True)}
        )


def _next_line() -> str:
    print("> ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline()
