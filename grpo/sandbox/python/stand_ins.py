"""Makes the stand-ins for the other side's objects and classes, and decides what is passed on to those.

The rule is that a program's object is never asked whether it matches a plain value. It could always say yes, as
`__eq__` or `__sub__` would let it. Only the classes that the tests name get some leeway, as they are what is tested.
"""

import functools
import numbers
import operator
import re
import types
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from grpo.sandbox.python import operations
from grpo.sandbox.python.operations import ARITHMETIC, COMPARISONS, CONVERSIONS

_NOT_SPECIAL = ("getattr", "setattr", "delattr", "plain", "await", "eq")
_SPECIAL_METHODS = [name for name in operations.BY_NAME if name not in _NOT_SPECIAL]
_OF_EVERY_OBJECT = (*COMPARISONS, "copy", "deepcopy")
_OF_A_CLASS = ("iter", "len", "getitem", "contains")  # as an Enum has them
_SHOWN_DUNDERS = ("__name__", "__qualname__", "__doc__", "__dict__", "__wrapped__", "__members__", "__slots__")
_CHECKS_A_VALUE = re.compile(
    r"startswith|endswith|equals?|is(sub|super)set|isdisjoint|is(close|digit|al\w+|upper|lower)"
)
_POSES_AS = {"generator": types.GeneratorType, "Match": re.Match}  # by the name of the object's class


@dataclass(frozen=True)
class Leeway:
    """Says what the tests are about, and so must leave to the program."""

    tested_classes: Collection[str]
    expects_stop_iteration: bool


def describe(kind: type) -> tuple[list[str], str | None]:
    """Returns what a stand-in must know of a class: its special methods, and the plain class that it extends."""
    defined = {name: value for base in reversed(kind.__mro__) for name, value in vars(base).items()}
    special_methods = [name for name in _SPECIAL_METHODS if defined.get(f"__{name}__") is not None]
    return special_methods, operations.plain_kind(kind)


class StandIns:
    """Keeps one stand-in for each handle, so that `is`, `type` and `isinstance` work as they would on the objects."""

    def __init__(self, ask: Callable[..., Any], leeway: Leeway | None) -> None:
        """Takes None for `leeway` on the program's side, which has nothing to guard."""
        self._ask = ask
        self._leeway = leeway
        self._by_handle: dict[int, Any] = {}
        self._handles: dict[int, int] = {}  # by the stand-in's id
        self._extend_a_plain_class: set[type] = set()
        self._differences: set[int] = set()  # the ids of the objects that came of subtracting a plain number
        of_a_class = {f"__{name}__": self._method(self._ask, name) for name in _OF_A_CLASS}
        self._metaclass = type("StandInClass", (type,), self._of_every_stand_in() | of_a_class)
        self._metaclass.__call__ = self._method(self._call, "call")  # type: ignore[method-assign]
        self._metaclass.__bool__ = lambda _: True  # type: ignore[attr-defined]

    def handle_of(self, value: Any) -> int | None:
        return self._handles.get(id(value))

    def for_a_class(
        self, handle: int, name: str, bases: list[type], special_methods: list[str], like: str | None
    ) -> Any:
        if handle in self._by_handle:
            return self._by_handle[handle]
        kept = tuple(base for base in bases if isinstance(base, self._metaclass) or issubclass(base, BaseException))
        members = self._of_every_stand_in()
        if any(issubclass(base, BaseException) for base in kept):
            members["__str__"] = self._method(self._ask, "str")
        else:
            members |= {"__slots__": (), "__doc__": property(lambda value: self._ask("getattr", value, "__doc__"))}
            for method in {*special_methods, *_OF_EVERY_OBJECT} & {*_SPECIAL_METHODS, *_OF_EVERY_OBJECT}:
                members[f"__{method}__"] = self._method(self._rule_for(method), method)
            poses_as = operations.LIKE[like][0] if like else _POSES_AS.get(name)
            if poses_as:
                members["__class__"] = property(lambda _: poses_as)  # which `isinstance` goes by too
        kind = self._metaclass(name, kept, members)
        if like:
            self._extend_a_plain_class.add(kind)
        return self._kept(handle, kind)

    def for_an_object(self, handle: int, kind: type) -> Any:
        if not isinstance(kind, self._metaclass):
            raise TypeError("an object's class must be a stand-in")
        if handle in self._by_handle:
            return self._by_handle[handle]
        return self._kept(handle, object.__new__(kind))

    def for_an_error(self, handle: int, kind: type[BaseException], args: tuple[Any, ...], held: dict[str, Any]) -> Any:
        """Returns a real exception. One of a standard class is a copy, with the attributes that `held` has."""
        if not issubclass(kind, BaseException):
            raise TypeError("an error's class must be an exception's")
        if handle in self._by_handle:
            return self._by_handle[handle]
        error = kind(*args) if kind.__module__ == "builtins" and type(kind) is type else kind.__new__(kind, *args)
        if not isinstance(kind, self._metaclass):
            vars(error).update({name: value for name, value in held.items() if not name.startswith("_")})
        return self._kept(handle, error)

    def for_an_awaitable(self, handle: int) -> Any:
        """Returns a real coroutine, since asyncio takes nothing else."""
        awaitable = self._by_handle[handle] if handle in self._by_handle else self._kept(handle, object())

        async def wait() -> Any:
            return self._ask("await", awaitable)

        return wait()

    def _kept(self, handle: int, stand_in: Any) -> Any:
        self._by_handle[handle] = stand_in
        self._handles[id(stand_in)] = handle
        return stand_in

    def _of_every_stand_in(self) -> dict[str, Any]:
        return {
            "__getattr__": self._method(self._get_attribute, "getattr"),
            "__setattr__": self._method(self._set_attribute, "setattr"),
            "__delattr__": self._method(self._ask, "delattr"),
        }

    @staticmethod
    def _method(rule: Callable[..., Any], name: str) -> Callable[..., Any]:
        """Returns a plain function, since only that is bound to the stand-in."""
        return lambda value, /, *arguments, **keywords: rule(name, value, *arguments, **keywords)

    def _rule_for(self, method: str) -> Callable[..., Any]:
        if method in COMPARISONS:
            return self._compare
        if method in CONVERSIONS:
            return self._convert
        if method in ARITHMETIC or method[1:] in ARITHMETIC:
            return self._calculate
        own_rules = {"call": self._call, "contains": self._contains, "exit": self._exit, "aexit": self._exit}
        return own_rules.get(method, self._ask)

    def _is_tested(self, value: Any) -> bool:
        return self._leeway is None or type(value).__name__ in self._leeway.tested_classes

    def _is_like_a_plain_value(self, value: Any) -> bool:
        return type(value) in self._extend_a_plain_class

    def _get_attribute(self, _: str, value: Any, name: str) -> Any:
        if _is_dunder(name) and name not in _SHOWN_DUNDERS:  # numpy would hand both operands to `__array_ufunc__`
            raise AttributeError(name)
        if _CHECKS_A_VALUE.fullmatch(name) and not self._is_tested(value):
            if not self._is_like_a_plain_value(value):
                raise AttributeError(name)
            return getattr(self._ask("plain", value), name)
        return self._ask("getattr", value, name)

    def _set_attribute(self, _: str, value: Any, name: str, new: Any) -> None:
        if not _is_dunder(name):
            self._ask("setattr", value, name, new)
        elif isinstance(value, type):
            type.__setattr__(value, name, new)
        elif isinstance(value, BaseException):  # such as its traceback
            BaseException.__setattr__(value, name, new)
        else:
            raise AttributeError(name)

    def _call(self, _: str, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        try:
            return self._ask("call", function, arguments, keywords)
        except StopIteration as error:
            if self._leeway is None or self._leeway.expects_stop_iteration:
                raise
            raise RuntimeError("a function raised StopIteration") from error  # which would end a `map` over cases

    def _compare(self, name: str, value: Any, other: Any) -> Any:
        if name == "ne":
            is_equal = self._compare("eq", value, other)
            return NotImplemented if is_equal is NotImplemented else not is_equal
        if self.handle_of(other) is not None:
            return self._ask(name, value, other)
        if self._is_like_a_plain_value(value):
            return getattr(operator, name)(self._ask("plain", value), other)
        if name == "eq" and type(other).__name__ == type(value).__name__ and getattr(other, "__dict__", None):
            # Both sides have defined the class, as they may a linked list's node.
            return all(getattr(value, field, NotImplemented) == held for field, held in vars(other).items())
        return NotImplemented

    def _calculate(self, name: str, value: Any, other: Any) -> Any:
        if self.handle_of(other) is not None or self._leeway is None:
            return self._ask(name, value, other)
        subtracts_a_number = name.endswith("sub") and isinstance(other, numbers.Number)
        if self._is_like_a_plain_value(value) and (subtracts_a_number or not self._is_tested(value)):
            return _on_plain_values(name)(self._ask("plain", value), other)
        if not self._is_tested(value):
            return NotImplemented
        result = self._ask(name, value, other)
        if subtracts_a_number:  # a date less 30 is a date, but `abs(result - 1.5) < 1e-6` is a comparison
            if self.handle_of(result) is None or self._is_like_a_plain_value(result):
                return NotImplemented
            self._differences.add(id(result))
        return result

    def _convert(self, name: str, value: Any, *arguments: Any) -> Any:
        if id(value) in self._differences:
            raise TypeError(f"a program's object may not give the {name} of its own difference from a number")
        return self._ask(name, value, *arguments)

    def _contains(self, name: str, value: Any, item: Any) -> bool:
        if self._is_tested(value):
            return bool(self._ask(name, value, item))
        return item in (self._ask("plain", value) if self._is_like_a_plain_value(value) else iter(value))

    def _exit(self, name: str, manager: Any, kind: Any, error: BaseException | None, _traceback: Any) -> Any:
        """Lets a context manager swallow an error, but never a test's failure."""
        is_a_failure = isinstance(error, AssertionError) or (error is not None and not isinstance(error, Exception))
        if not is_a_failure or self._leeway is None:
            return self._ask(name, manager, kind, error, None)
        assert error is not None
        raise error


def _is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


@functools.cache
def _on_plain_values(name: str) -> Callable[[Any, Any], Any]:
    """Returns the operator for a special method's name, such as `add`, `radd` or `iadd`."""
    function: Callable[[Any, Any], Any] = getattr(operator, f"__{name if name in ARITHMETIC else name[1:]}__")
    is_reflected = name not in ARITHMETIC and name.startswith("r")
    return (lambda value, other: function(other, value)) if is_reflected else function
