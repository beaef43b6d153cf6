"""Hashes the code of a function or class that `grpo.train` was given, so that a resume notices an edit.

Its pickle can't serve for that: it holds line numbers, a notebook's cell names, and ids that differ in each process.
"""

import hashlib
import inspect
import re
from collections.abc import Iterator
from functools import partial
from types import CellType, CodeType, FunctionType
from typing import Any

_MAX_MEMBERS = 1000


def object_digest(thing: Any) -> str:
    """Covers its code, and the constants and the functions of its own module that this code names."""
    return hashlib.sha256(ascii(list(_parts(thing, seen=set()))).encode()).hexdigest()


def _parts(thing: Any, seen: set[int]) -> Iterator[Any]:
    if isinstance(thing, str | bytes | int | float | None):
        yield thing
    elif isinstance(thing, set | frozenset) and len(thing) <= _MAX_MEMBERS:  # its order differs from process to process
        yield sorted(ascii(list(_parts(member, seen))) for member in thing)
    else:
        for member in _members(thing, seen):
            yield from _parts(member, seen)


def _members(thing: Any, seen: set[int]) -> list[Any]:
    """Returns what makes up the thing. The attributes of an instance are state, and a large collection is data."""
    if isinstance(thing, tuple):
        return list(thing) if len(thing) <= _MAX_MEMBERS else []
    if isinstance(thing, list | dict) and id(thing) not in seen and len(thing) <= _MAX_MEMBERS:
        seen.add(id(thing))
        return [*thing, *thing.values()] if isinstance(thing, dict) else list(thing)
    if isinstance(thing, re.Pattern):
        return [thing.pattern, thing.flags]
    if isinstance(thing, CodeType):
        return [thing.co_code, thing.co_names, thing.co_consts]
    if isinstance(thing, partial):
        return [thing.func, thing.args, tuple(thing.keywords.items())]
    if not callable(thing) or id(thing) in seen:
        return []
    if inspect.ismethod(thing):
        return [thing.__func__]
    if not isinstance(thing, FunctionType | type):
        return [getattr(thing, "__wrapped__", type(thing))]
    seen.add(id(thing))
    if isinstance(thing, type):
        return [member for member in vars(thing).values() if isinstance(member, FunctionType)]
    return _members_of_function(thing)


def _members_of_function(function: FunctionType) -> list[Any]:
    module = function.__module__
    named = [function.__globals__.get(name) for name in _names_in(function.__code__)]
    own = [value for value in named if not callable(value) or getattr(value, "__module__", None) == module]
    enclosed = [cell.cell_contents for cell in function.__closure__ or () if _is_filled(cell)]
    keyword_defaults = tuple((function.__kwdefaults__ or {}).items())
    return [function.__code__, function.__defaults__, keyword_defaults, *own, *enclosed]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def _is_filled(cell: CellType) -> bool:
    try:
        cell.cell_contents  # noqa: B018 (it raises for a variable that has no value yet)
    except ValueError:
        return False
    return True
