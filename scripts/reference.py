"""Writes the tables of docs/reference/ that come from the code. Each follows a comment that names it."""

import inspect
import json
import re
from pathlib import Path
from typing import Literal, get_args, get_origin
from unittest.mock import Mock

import grpo
import grpo.rewards
from grpo import main
from grpo.config import TaskConfig, section_in
from grpo.service.routes import Routes

PAGES = sorted((Path(__file__).parents[1] / "docs" / "reference").glob("*.md"))
TABLE = re.compile(r"(<!-- scripts/reference.py: (\w+) -->\n)(?:\n(?:\|.*\n)+)?")


def prose(thing):
    return " ".join(inspect.getdoc(thing).split())


def keys(section, prefix=""):
    for name, field in section.model_fields.items():
        if prefix:
            default = "required" if field.is_required() else f"`{json.dumps(field.default, default=lambda _: {})}`"
            choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
            one_of = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if choices else ""
            yield f"`{prefix}{name}`", default, field.description + one_of
        if (inner := section_in(field)) and section is not TaskConfig:
            yield from keys(inner, f"{prefix}{name}." + "NAME." * (get_origin(field.annotation) in (dict, list)))


def settings():
    return [("key", "default", "meaning"), *keys(grpo.Config)]


def commands():
    yield "command", "does"
    for parser in main._parsers()[1].values():
        usage = " ".join(parser.format_usage().split()[1:]).replace(" [-h]", "")
        yield f"`{usage}`", parser.description


def routes():
    yield "route", "does"
    paths = {}
    for route in Routes(Mock()).table():
        if route.path != "/view":  # the page's own
            paths.setdefault(prose(route.handler), []).append(f"`{route.method} {route.path}`")
    yield from ((", ".join(names), text) for text, names in paths.items())


def arguments(function, kinds=None):
    parameters = [p for p in inspect.signature(function).parameters.values() if not kinds or p.kind in kinds]
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def python():
    yield "name", "does"
    for name in ("train", "train_async", "load_config", "Result"):
        yield f"`grpo.{name}{arguments(getattr(grpo, name))}`", prose(getattr(grpo, name))
    yield from ((f"`grpo.{name}`", prose(getattr(grpo, name))) for name in ("InputError", "RunError"))


def rewards():
    yield "`use`", "does", "`args`"
    for name in grpo.rewards.__all__:
        reward = getattr(grpo.rewards, name)
        own = arguments(reward, [inspect.Parameter.KEYWORD_ONLY])[4:-1]
        yield f"`{name}`", inspect.getdoc(reward).partition("\n")[0], own and f"`{own}`"


def table(match):
    head, *rows = globals()[match[2]]()
    lines = [f"| {' | '.join(row)} |\n" for row in (head, *rows)]
    return f"{match[1]}\n{lines[0]}{'|---' * len(head)}|\n{''.join(lines[1:])}"


def current(page):
    return TABLE.sub(table, page.read_text())


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(current(page))
