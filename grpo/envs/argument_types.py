"""Gives the arguments of a call the types that the tool's JSON schema wants, since XML has only text.

An agent's or a server's schema may hold anything. What can't be understood of it allows every value.
"""

import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

_COMBINATIONS = ("allOf", "anyOf", "oneOf")
_PYTHON_WORDS = {"True": True, "False": False, "None": None}  # as templates print them
_TYPES = {
    str: ("string",),
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number",),
    list: ("array",),
    dict: ("object",),
    type(None): ("null",),
}
_NO_JSON = object()  # only a schema that says nothing of types allows it


def typed(arguments: dict[str, Any], parameters: Any) -> dict[str, Any]:
    """Returns the arguments with each text read as the schema of the tool's `parameters` wants it."""
    converted = dict(arguments)
    for name, value in arguments.items():
        schemas = list(_schemas_of(name, parameters))
        if schemas and isinstance(value, str):
            converted[name] = _read(value, {"anyOf": schemas}, parameters)
    return converted


def _read(text: str, schema: dict[str, Any], root: Any) -> Any:
    """Returns the first reading that the schema allows, or else the text, which the tool's own check will report."""
    try:
        parsed = json.loads(text, strict=False)
    except ValueError:
        parsed = _PYTHON_WORDS.get(text.strip(), text)
    if _allows(schema, _NO_JSON, root, {}):
        return parsed
    readings = [None, text] if parsed is None else [text, text.strip(), parsed]
    return next((reading for reading in readings if _allows(schema, reading, root, {})), text)


def _schemas_of(name: str, root: Any) -> Iterator[Any]:
    """Yields what the schema of all arguments says of one, also through its references and combinations."""
    left = [root]
    seen = set()
    while left:
        schema = left.pop()
        if not isinstance(schema, dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        properties = schema.get("properties")
        if isinstance(properties, dict) and name in properties:
            yield properties[name]
        elif isinstance(schema.get("additionalProperties"), dict):
            yield schema["additionalProperties"]
        left.append(referred(schema, root))
        for combination in _COMBINATIONS:
            left += listed(schema.get(combination))


def _allows(schema: Any, value: Any, root: Any, known: dict[int, bool]) -> bool:
    """Says whether the value has a type that the schema allows. `known` has the verdicts so far, by `id`."""
    if not isinstance(schema, dict):
        return schema is not False
    if id(schema) not in known:
        known[id(schema)] = False  # for a schema that refers to itself
        is_null_allowed = value is None and schema.get("nullable") is True
        known[id(schema)] = is_null_allowed or (_fits(schema, value) and _parts_allow(schema, value, root, known))
    return known[id(schema)]


def _fits(schema: dict[str, Any], value: Any) -> bool:
    if "const" in schema and not _is_among(value, [schema["const"]]):
        return False
    if "enum" in schema and not _is_among(value, listed(schema["enum"])):
        return False
    declared = [kind for kind in listed(schema.get("type")) if any(kind in kinds for kinds in _TYPES.values())]
    is_whole = isinstance(value, float) and value.is_integer()
    kinds = _TYPES.get(int if is_whole else type(value), ())
    return not declared or any(kind in declared for kind in kinds)


def _parts_allow(schema: dict[str, Any], value: Any, root: Any, known: dict[int, bool]) -> bool:
    required = [referred(schema, root), *listed(schema.get("allOf"))]
    if not all(_allows(part, value, root, known) for part in required):
        return False
    choices = listed(schema.get("anyOf")) + listed(schema.get("oneOf"))
    return not choices or any(_allows(choice, value, root, known) for choice in choices)


def _is_among(value: Any, members: list[Any]) -> bool:
    # In Python, True equals 1.
    return any(value == member and isinstance(value, bool) == isinstance(member, bool) for member in members)


def referred(schema: dict[str, Any], root: Any) -> Any:
    """Returns the part of the root that the schema's `$ref` names, or None. Nothing is fetched."""
    reference = schema.get("$ref")
    if not (isinstance(reference, str) and reference.startswith("#")):
        return None
    target = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        key = step.replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, dict) else None
    return target


def listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
