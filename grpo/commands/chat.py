"""Runs `grpo chat`, in which a person tries a run's model, with the run's system prompt and sampling settings."""

import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from grpo.commands.export import export
from grpo.config.files import read_saved_config
from grpo.config.root import Config
from grpo.monitor.console import printable
from grpo.service.summary import status_of
from grpo.storage.paths import RunPaths
from grpo.types import Chat, Tokenizer

if TYPE_CHECKING:  # importing torch takes seconds, so errors about the run folder come first
    from grpo.model.source import Source


def chat(run_dir: Path, step: str) -> None:
    paths = RunPaths(run_dir)
    is_finished = status_of(run_dir)["state"] == "finished"
    with tempfile.TemporaryDirectory(prefix="grpo-chat-") as scratch:
        if step == "last" and is_finished and paths.model.exists():
            folder = paths.model
        else:
            folder = Path(scratch)
            export(run_dir, step, folder)
        _converse(folder, read_saved_config(paths.config))


def _converse(folder: Path, config: Config) -> None:
    from grpo.data.rendering import one_bos, render, with_system
    from grpo.model.source import Source

    source = Source.open(str(folder))
    model = _load(source, config)
    tokenizer = source.tokenizer
    data = next(iter(config.by_task.values())).data
    is_chat = bool(tokenizer.chat_template and data.use_chat_template)
    with_bos = one_bos(tokenizer)

    messages: Chat = []
    print("Type a message. An empty line starts anew, and Ctrl-D ends.", file=sys.stderr)
    while line := _next_line():
        if not line.strip():
            messages = []
            continue
        earlier = messages if is_chat else []
        messages = with_system([*earlier, {"role": "user", "content": line.strip()}], data.system_prompt)
        if is_chat:
            text = render(tokenizer, messages, data.chat_template_args)
        else:
            text = "\n\n".join(message["content"] for message in messages)
        prompt_ids = with_bos(tokenizer.encode(text, add_special_tokens=False))
        messages.append({"role": "assistant", "content": _stream_reply(model, tokenizer, prompt_ids)})


def _load(source: "Source", config: Config) -> Any:
    """Returns the model, set to sample as the run's evaluations of its first task do."""
    import torch
    import transformers

    from grpo.model.hardware import compute_dtype

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model: Any = source.load(compute_dtype(config.model.dtype, device)).to(device)
    rollout = next(iter(config.by_task.values())).rollout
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
    return model


def _stream_reply(model: Any, tokenizer: Tokenizer, prompt_ids: list[int]) -> str:
    """Prints the model's reply while it is sampled, and returns it."""
    import torch
    import transformers

    class Printer(transformers.TextStreamer):
        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            print(printable(text), end="\n" if stream_end else "", flush=True)

    ids = torch.tensor([prompt_ids], device=model.device)
    printer = Printer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    output = model.generate(ids, attention_mask=torch.ones_like(ids), tokenizer=tokenizer, streamer=printer)
    return str(tokenizer.decode(output[0, len(prompt_ids) :], skip_special_tokens=True))


def _next_line() -> str:
    print("> ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline()
