"""Connects a program and its tests. Each side asks the other to do things with the objects that it has been shown.

A request is answered before its sender goes on. Meanwhile the sender answers requests in turn, such as a call of a
function that it has passed. The tests' side trusts nothing that it reads.
"""

import builtins
import os
import sys
import threading
import types
from collections.abc import Callable
from json import dumps, loads  # bound now, as a test may patch them
from typing import Any, NoReturn

from grpo.sandbox import wire
from grpo.sandbox.python import contents, operations, stand_ins, values
from grpo.sandbox.python.links import Links
from grpo.sandbox.python.stand_ins import Leeway, StandIns
from grpo.sandbox.python.values import Nodes, Reader, Writer

# Through any of these, a program could find the tests' code and their expected values.
_INNARDS = (types.ModuleType, types.FrameType, types.CodeType, types.TracebackType)
_ALWAYS_SHOWN = ("__name__", "__qualname__", "__doc__")
# A container that crosses in one of these is held on both sides, and either may change it later.
_OF_VARIABLES = ("getattr", "setattr", "global", "attribute", "set an attribute")


class Peer:
    """Is one end of the connection."""

    def __init__(
        self,
        services: dict[str, Callable[..., Any]],
        nodes: Nodes,
        leeway: Leeway | None = None,
        before_a_call: Callable[[], None] = lambda: None,
        printed: Callable[[], str] = str,
    ) -> None:
        """Takes more operations for the other side to ask for.

        The tests' side gives `leeway`, which makes it guard against the other, and `before_a_call`.
        The program's side gives `printed`, which returns what it has printed since the last message.
        """
        self._before_a_call = before_a_call
        self._operations = operations.BY_NAME | services
        self._nodes = nodes
        self._is_guarded = leeway is not None
        self._printed = printed
        self._links = Links()
        self._stand_ins = StandIns(self.ask, leeway)
        self._shown: dict[int, Any] = {}  # by id, which is the handle that the other side knows
        self._incoming = os.fdopen(wire.CHANNEL, "rb", closefd=False)
        self._outgoing = os.fdopen(wire.CHANNEL, "wb", closefd=False)
        self._lock = threading.RLock()

    def ask(self, operation: str, /, *arguments: Any) -> Any:
        """Returns or raises what the other side does. Containers among the arguments change as they did there."""
        with self._lock:
            if operation == "call":
                self._before_a_call()
            writer = Writer(self._write_object, self._links, self._nodes)
            is_a_constructor = operation == "call" and isinstance(arguments[0], type)
            writer.makes_links = is_a_constructor or operation in _OF_VARIABLES
            with values.with_room_to_nest():
                self._send({"operation": operation, "arguments": writer.write_all(arguments)}, writer)
            while True:
                message = self._receive() or _give_up()
                if "operation" not in message:
                    break
                self._answer(message)
            has_raised, result = self._read_reply(message, writer.containers)
        if has_raised:
            raise result
        return result

    def serve(self) -> None:
        """Answers requests until the other side ends."""
        while message := self._receive():
            self._answer(message)

    def is_theirs(self, error: BaseException) -> bool:
        return self._stand_ins.handle_of(error) is not None

    def _read_reply(self, reply: dict[str, Any], containers: list[Any]) -> tuple[bool, Any]:
        reader = Reader(self._read_object, self._links, self._nodes, containers)
        try:
            with values.with_room_to_nest():
                for number, items in reply["changed"]:
                    contents.fill(containers[number], reader.read_all(items))
                result = reader.read(reply["result"])
                self._read_the_end(reply, reader)
            return reply["raised"], result
        except Exception:  # noqa: BLE001 (a forged reply must not pass for an error that a test expects)
            _give_up()

    def _answer(self, request: dict[str, Any]) -> None:
        reader = Reader(self._read_object, self._links, self._nodes)
        try:
            with values.with_room_to_nest():
                arguments = reader.read_all(request["arguments"])
                self._read_the_end(request, reader)
            operation = self._operations[request["operation"]]
        except Exception:  # noqa: BLE001 (as for a forged reply)
            _give_up()
        earlier = list(map(contents.items_of, reader.containers))
        has_raised = False
        try:
            self._check(request["operation"], arguments)
            result = operation(*arguments)
        except BaseException as error:  # noqa: BLE001 (the other side raises it)
            has_raised = True
            result = error
        writer = Writer(self._write_object, self._links, self._nodes, reader.containers)
        writer.makes_links = request["operation"] in _OF_VARIABLES
        with values.with_room_to_nest():
            changed = [
                [number, writer.write_all(contents.items_of(container))]
                for number, container in enumerate(reader.containers)
                if contents.has_changed(container, earlier[number])
            ]
            self._send({"changed": changed, "raised": has_raised, "result": writer.write(result)}, writer)

    def _check(self, operation: str, arguments: list[Any]) -> None:
        """Lets a program use only what the tests have passed to it, and only through public names."""
        if not self._is_guarded or operation not in operations.BY_NAME:
            return
        if id(arguments[0]) not in self._shown:  # such as a string, whose `format` reads any attribute
            _give_up()
        if operation in ("getattr", "setattr", "delattr"):
            name = arguments[1]
            is_read_by_decorators = operation == "getattr" and name in _ALWAYS_SHOWN
            if type(name) is not str or (name.startswith("_") and not is_read_by_decorators):
                raise AttributeError(name)

    def _write_object(self, writer: Writer, value: Any) -> list[Any]:
        handle = self._stand_ins.handle_of(value)
        if handle is not None:
            return ["yours", handle]
        if self._is_guarded and isinstance(value, _INNARDS):
            return writer.write(NotImplemented)  # type: ignore[no-any-return]
        if isinstance(value, type) and _shared_class(value.__module__, value.__name__) is value:
            return ["shared class", value.__module__, value.__name__]
        self._shown[id(value)] = value
        if isinstance(value, type):
            return ["class", id(value), value.__name__, writer.write_all(value.__bases__), *stand_ins.describe(value)]
        if isinstance(value, types.CoroutineType) or type(value).__name__.startswith("async_generator_"):
            return ["awaitable", id(value)]
        if isinstance(value, BaseException):
            attributes = {name: held for name, held in vars(value).items() if not name.startswith("_")}
            return ["error", id(value), *writer.write_all([type(value), value.args, attributes])]
        return ["object", id(value), self._write_class_of(writer, value)]

    def _write_class_of(self, writer: Writer, value: Any) -> list[Any]:
        """Describes the class even if both sides have it, since the stand-in must not be an instance of it."""
        kind = type(value)
        if _shared_class(kind.__module__, kind.__name__) is not kind:
            return self._write_object(writer, kind)
        self._shown[id(kind)] = kind
        return ["class", id(kind), kind.__name__, [], *stand_ins.describe(kind)]

    def _read_object(self, reader: Reader, written: list[Any]) -> Any:
        match written:
            case ["yours", handle]:
                return self._shown[handle]
            case ["shared class", module, name] if shared := _shared_class(module, name):
                return shared
            case ["class", handle, name, bases, special_methods, like]:
                return self._stand_ins.for_a_class(handle, name, reader.read_all(bases), special_methods, like)
            case ["object", handle, kind]:
                return self._stand_ins.for_an_object(handle, reader.read(kind))
            case ["error", handle, *parts]:
                return self._stand_ins.for_an_error(handle, *reader.read_all(parts))
            case ["awaitable", handle]:
                return self._stand_ins.for_an_awaitable(handle)
        raise ValueError("no such kind of value")

    def _send(self, message: dict[str, Any], writer: Writer) -> None:
        """Ends the message with what every message has, and sends it."""
        message["linked"] = writer.write_all(self._links.changed())
        message["fields"] = writer.write_fields()
        message["printed"] = self._printed()
        self._links.note_as_sent(writer.containers)
        try:
            self._outgoing.write(dumps(message).encode() + b"\n")
            self._outgoing.flush()
        except ConnectionError:
            _give_up()

    def _read_the_end(self, message: dict[str, Any], reader: Reader) -> None:
        reader.read_all(message["linked"])  # which changes this side's copies
        reader.read_fields(message["fields"])
        self._links.note_as_sent(reader.containers)

    def _receive(self) -> dict[str, Any] | None:
        try:
            line = self._incoming.readline()
            if not line:
                return None
            with values.with_room_to_nest():
                message: dict[str, Any] = loads(line)
            sys.stdout.write(message["printed"])  # so that tests which capture the output see the program's
        except Exception:  # noqa: BLE001 (as for a forged reply)
            _give_up()
        return message


def _shared_class(module: str, name: str) -> type | None:
    """Returns a class that means the same on both sides: a built-in one, a plain value's, or a standard error.

    unittest's errors are left out, or a program could skip its tests.
    """
    if name in values.KINDS and values.KINDS[name].__module__ == module:
        return values.KINDS[name]
    package = module.partition(".")[0]
    if package not in sys.stdlib_module_names or package == "unittest":
        return None
    found = getattr(sys.modules.get(module), name, None)
    if not isinstance(found, type):
        return None
    return found if sys.modules[module] is builtins or issubclass(found, BaseException) else None


def _give_up() -> NoReturn:
    """Ends this process as failed, since the other has ended or speaks nonsense. A test could catch an exception."""
    os._exit(1)
