"""Prepares JSON schemas for a grammar."""

import json
from collections.abc import Iterator
from typing import Any

from grpo.envs.argument_types import listed, referred

Schema = dict[str, Any]

_DEFINITIONS = ("$defs", "definitions")
_MAY_ADD_PROPERTIES = {"additionalProperties", "patternProperties", "anyOf", "oneOf", "$ref"}
_DEEPEST = 16  # references that are followed in a row


def without_undeclared_keys(schema: Schema) -> Schema:
    """Has each object that lists its properties take no others, unless the schema says that it does.

    JSON Schema allows any other key by default, but whoever asks for `{name, age}` wants just those.
    """
    if '"allOf"' in json.dumps(schema):  # each of its parts may list only some of an object's properties
        return schema
    closed: Schema = _closed(schema)
    return closed


def _closed(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_closed(part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    closed = dict(schema)
    for key in ("properties", *_DEFINITIONS):
        if isinstance(schema.get(key), dict):
            closed[key] = {name: _closed(part) for name, part in schema[key].items()}
    properties = schema.get("properties")
    alternatives = () if properties else ("anyOf", "oneOf")
    for key in schema.keys() & {"items", "prefixItems", "additionalProperties", *alternatives}:
        closed[key] = _closed(schema[key])
    if isinstance(properties, dict) and properties and not schema.keys() & _MAY_ADD_PROPERTIES:
        closed["properties"] = {name: {} for name in required(schema) if name not in properties} | closed["properties"]
        closed["additionalProperties"] = False
    return closed


def required(schema: Schema) -> list[str]:
    return [name for name in listed(schema.get("required")) if isinstance(name, str)]


def of_arguments(parameters: Schema | None) -> Schema:
    """Returns the schema of a tool's arguments, which are an object even if the tool does not say so."""
    schema = (parameters or {}) | {"type": "object"}
    lists_nothing = not (
        schema.get("properties") or required(schema) or schema.keys() & {"allOf", *_MAY_ADD_PROPERTIES}
    )
    if lists_nothing:
        return schema | {"additionalProperties": False}
    return without_undeclared_keys(schema)


def alternatives(schema: Any, root: Schema, depth: int = 0) -> Iterator[Schema]:
    """Yields schemas of at most one type each, of which a value must fit one. Each stands alone, without the root."""
    if schema is False or depth > _DEEPEST:
        return
    if not isinstance(schema, dict):
        schema = {}
    siblings = {key: value for key, value in schema.items() if key not in ("$ref", "anyOf", "oneOf")}
    parts = listed(schema.get("anyOf") or schema.get("oneOf") or referred(schema, root))
    if not parts and isinstance(schema.get("type"), list):
        parts = [{"type": kind} for kind in schema["type"]]
    for part in parts:
        yield from alternatives(siblings | part if isinstance(part, dict) else part, root, depth + 1)
    if not parts:
        yield schema | {key: root[key] for key in _DEFINITIONS if key in root}
