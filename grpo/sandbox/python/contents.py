"""Reads and replaces what is in a value that can change: a container, a numpy array, or a node."""

import itertools
import operator
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

CONTAINERS = (list, set, dict, bytearray, deque, OrderedDict, Counter, defaultdict)


def is_array(value: Any) -> bool:
    return "numpy" in sys.modules and type(value) is getattr(sys.modules["numpy"], "ndarray", None)


def items_of(container: Any) -> list[Any]:
    """Returns what is in it. A mapping's keys and values alternate, as do a node's fields and theirs."""
    if is_array(container):
        return list(container.flat) if container.dtype.hasobject else [container.tobytes()]
    held = _holder(container)
    if isinstance(held, dict):
        return list(itertools.chain.from_iterable(held.items()))
    return list(held)


def has_changed(container: Any, earlier_items: list[Any]) -> bool:
    items = items_of(container)
    if is_array(container) and not container.dtype.hasobject:
        return items != earlier_items
    return len(items) != len(earlier_items) or not all(map(operator.is_, items, earlier_items))


def fill(container: Any, items: list[Any]) -> None:
    """Makes the container hold the items, as `items_of` lists them."""
    if is_array(container):
        _fill_array(container, items)
        return
    held = _holder(container)
    held.clear()
    if isinstance(held, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            held[key] = value
    elif isinstance(held, set):
        held.update(items)
    else:
        held.extend(items)


def _holder(container: Any) -> Any:
    return container if type(container) in CONTAINERS else vars(container)


def _fill_array(array: Any, items: list[Any]) -> None:
    if array.dtype.hasobject:
        for index, item in enumerate(items):
            array.flat[index] = item
    elif array.size:
        array[...] = sys.modules["numpy"].frombuffer(items[0], array.dtype).reshape(array.shape)
