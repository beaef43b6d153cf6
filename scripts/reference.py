"""Writes the parts of docs/reference/ that come from the code: the settings' tables, and each command's help.

A page asks for a part with a pair of comments, and this script replaces what stands between them:

    <!-- scripts/reference.py: section learner -->
    <!-- end -->
"""

import json
import re
from pathlib import Path
from typing import get_origin

import grpo
from grpo import main
from grpo.commands.help_texts import OF_THE_COMMANDS
from grpo.config import TaskConfig, section_in

PAGES = sorted((Path(__file__).parents[1] / "docs" / "reference").glob("*.md"))
PART = re.compile(r"<!-- scripts/reference.py: (\w+) (\w+) -->\n.*?<!-- end -->", re.DOTALL)


def settings(section=grpo.Config, prefix=""):
    """Yields the dotted key and the field of each setting. `NAME` stands for the name of a reward, a task or a set."""
    for name, field in section.model_fields.items():
        if prefix:
            yield prefix + name, field
        inner = section_in(field)
        if inner and section is not TaskConfig:  # a task's sections have the keys of the top level's
            has_names = get_origin(field.annotation) in (dict, list)
            yield from settings(inner, f"{prefix}{name}.NAME." if has_names else f"{prefix}{name}.")


def default_of(field):
    if field.is_required():
        return "required"
    if field.default and isinstance(field.default, str):
        return f"`{field.default}`"
    as_json = json.dumps(field.default, default=lambda _section: {})
    return f"`{as_json.replace('e-0', 'e-')}`"


def table(head, rows):
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def section(name):
    """Returns the table of one top-level section of the config."""
    rows = [
        [f"`{key}`", default_of(field), " ".join(field.description.split())]
        for key, field in settings()
        if key.startswith(f"{name}.")
    ]
    return table(["setting", "default", "what it does"], rows)


def command(name):
    """Returns what `grpo NAME --help` says."""
    text = OF_THE_COMMANDS[name]
    _, parsers = main._parsers()
    usage = " ".join(parsers[name].format_usage().split()).removeprefix("usage: ").replace(" [-h]", "")
    rows = [[f"`{spelling_of(action)}`", action.help] for action in parsers[name]._actions if action.dest != "help"]
    examples = "\n".join(["```sh", *text.examples, "```"])
    return "\n\n".join([f"`{usage}`", text.description, table(["argument", "meaning"], rows), examples])


def spelling_of(action):
    """Returns an argument as the usage line has it, such as `--config FILE`."""
    takes_a_value = action.nargs != 0
    value = [action.metavar or action.dest.upper()] if takes_a_value else []
    return " ".join([*action.option_strings, *value])


def rewritten(part):
    kind, name = part.groups()
    write = {"section": section, "command": command}[kind]
    return f"<!-- scripts/reference.py: {kind} {name} -->\n\n{write(name)}\n\n<!-- end -->"


def current(page):
    return PART.sub(rewritten, page.read_text())


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(current(page))
