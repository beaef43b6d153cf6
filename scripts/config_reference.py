"""Prints docs/config.md. Usage: .venv/bin/python scripts/config_reference.py >docs/config.md"""

import json
from typing import Literal, get_args, get_origin

from grpo.config import TaskConfig, section_in
from grpo.config.root import Config

HEAD = """\
# Settings

<!-- Written by scripts/config_reference.py, from grpo/config/__init__.py. -->

Most runs need only `model.name`, `data.train`, and one of `rewards`, `environment` and `agent`. On the command line a
setting is `section.key=value`, with the value in YAML (but `#` starts no comment), and a reward is addressed by its
name: `rewards.brevity.weight=0.5`. A relative input path counts from the config file's folder; one on the command line,
and `run.dir`, from the working directory. A time-out or limit is in seconds, or like `90m`, `4h`, `04:00:00`.
"""


def rows(section, prefix=""):
    for name, field in section.model_fields.items():
        default = "required" if field.is_required() else f"`{json.dumps(field.default, default=lambda _: {})}`"
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        text = field.description + (f" One of {', '.join(f'`{choice}`' for choice in choices)}." if choices else "")
        yield f"| `{prefix}{name}` | {default} | {text} |"
        if (inner := section_in(field)) and section is not TaskConfig:
            yield from rows(inner, f"{name}.NAME." if get_origin(field.annotation) is dict else f"{name}.")


print(HEAD, end="")
for name, field in Config.model_fields.items():
    print(
        f"\n## {name}\n\n| key | default | meaning |\n|---|---|---|",
        *rows(section_in(field), "NAME." * (name == "tasks")),
        sep="\n",
    )
