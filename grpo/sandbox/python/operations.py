"""Lists what one side may do with an object of the other's. These functions run where the object is."""

import asyncio
import contextlib
import copy
import functools
import math
import operator
from collections import UserList, UserString, deque
from collections.abc import Awaitable, Callable, Mapping, Set
from typing import Any

# In place of an object of one of these classes, a comparison with a plain value takes its plain copy.
LIKE: dict[str, tuple[type, Callable[[Any], Any]]] = {
    "int": (int, int.__int__),
    "float": (float, float.__float__),
    "str": (str, str.__str__),
    "bytes": (bytes, bytes),
    "tuple": (tuple, tuple),
    "list": (list, list),
    "dict": (dict, dict),
    "set": (set, set),
    "deque": (deque, deque),
    "UserList": (UserList, list),
    "UserString": (UserString, str),
    "Mapping": (Mapping, dict),
    "Set": (Set, set),
}
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
ARITHMETIC = (
    "add",
    "sub",
    "mul",
    "matmul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "lshift",
    "rshift",
    "and",
    "or",
    "xor",
)
# These make a plain value of an object, as a test does just before it compares the two.
CONVERSIONS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "round": round,
    "bool": bool,
    "int": int,
    "float": float,
    "complex": complex,
    "index": operator.index,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
}
_PROTOCOLS = ("enter", "exit", "aenter", "aexit", "aiter", "anext", "get", "set")
OTHERS: dict[str, Callable[..., Any]] = {
    "len": len,
    "iter": iter,
    "next": next,
    "reversed": reversed,
    "hash": hash,
    "str": str,
    "repr": repr,
    "format": format,
    "dir": dir,
    "copy": copy.copy,
    "deepcopy": lambda value, _memo: copy.deepcopy(value),
    "neg": operator.neg,
    "pos": operator.pos,
    "invert": operator.invert,
    "contains": operator.contains,
    "getitem": operator.getitem,
    "setitem": operator.setitem,
    "delitem": operator.delitem,
}

_event_loop = functools.cache(asyncio.new_event_loop)


def _special_method(name: str, value: Any, *arguments: Any) -> Any:
    return getattr(type(value), f"__{name}__")(value, *arguments)


def _is_equal(left: Any, right: Any) -> bool:
    """Compares two objects by their own rule, unless that rule also calls things equal that plainly are not."""
    if left is right:
        return True
    return bool(left == right) and not any(_claims_to_equal(left, decoy) for decoy in _decoys(right))


def _claims_to_equal(value: Any, decoy: Any) -> bool:
    try:
        return bool(value == decoy)
    except Exception:  # noqa: BLE001 (an honest comparison may well fail on a decoy)
        return False


def _decoys(value: Any) -> list[Any]:
    """Returns a bare object, and if it can a copy of the value that has such an object in each attribute."""
    decoys = [object()]
    if getattr(value, "__dict__", None) and not plain_kind(type(value)):
        with contextlib.suppress(TypeError):  # a built-in base has a constructor of its own
            decoy = object.__new__(type(value))
            vars(decoy).update({name: _Unlike() for name in vars(value)})
            decoys.append(decoy)
    return decoys


class _Unlike:
    """Fills a decoy's attributes."""


def plain_kind(kind: type) -> str | None:
    """Returns the key in LIKE of the plain class that this one extends."""
    return next((name for name, (base, _) in LIKE.items() if issubclass(kind, base)), None)


def _plain_copy(value: Any) -> Any:
    _, make_plain = LIKE[plain_kind(type(value)) or ""]
    return make_plain(value)


def _wait_for(awaitable: Awaitable[Any]) -> Any:
    return _event_loop().run_until_complete(awaitable)


_SPECIAL = [*_PROTOCOLS, "lt", "le", "gt", "ge", *(side + name for name in ARITHMETIC for side in ("", "r", "i"))]
BY_NAME: dict[str, Callable[..., Any]] = {
    "call": lambda function, arguments, keywords: function(*arguments, **keywords),
    "getattr": getattr,
    "setattr": setattr,
    "delattr": delattr,
    "eq": _is_equal,
    "plain": _plain_copy,
    "await": _wait_for,
    **CONVERSIONS,
    **OTHERS,
    **{name: functools.partial(_special_method, name) for name in _SPECIAL},
}
