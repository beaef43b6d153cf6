"""Holds the names that a program may use without importing them, because its data set's own judge supplies them."""

import importlib
import typing
from typing import Any

# The judges of APPS, TACO and LiveCodeBench, and LeetCode itself, import these before a program.
_WITH_ALL_THEIR_NAMES = "string re datetime collections heapq bisect copy math random statistics itertools functools"
_BY_THEIR_OWN_NAME = f"{_WITH_ALL_THEIR_NAMES} fractions io json operator sys time"


class ListNode:
    """Is a node of a linked list, as LeetCode's problems describe it."""

    def __init__(self, val: Any = 0, next: Any = None) -> None:
        self.val = val
        self.next = next


class TreeNode:
    """Is a node of a binary tree, as LeetCode's problems describe it."""

    def __init__(self, val: Any = 0, left: Any = None, right: Any = None) -> None:
        self.val = val
        self.left = left
        self.right = right


def _public_names(module: str) -> dict[str, Any]:
    names = vars(importlib.import_module(module))
    return {name: names[name] for name in names.get("__all__", names) if not name.startswith("_")}


# Since Python 3.14 an annotation is not evaluated, so a missing `List` makes no program wrong.
FOR_ANNOTATIONS = {name: getattr(typing, name) for name in typing.__all__ if name[0].isupper() and name != "ByteString"}
NODES = {"ListNode": ListNode, "TreeNode": TreeNode}
BY_A_JUDGE = dict(FOR_ANNOTATIONS)
for _module in [*_WITH_ALL_THEIR_NAMES.split(), "operator"]:
    BY_A_JUDGE |= _public_names(_module)
BY_A_JUDGE |= {name: importlib.import_module(name) for name in _BY_THEIR_OWN_NAME.split()}
