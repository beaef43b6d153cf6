"""Turns an OpenEnv server's observations into text for the model, and the model's text into actions."""

import json
from typing import Any

from grpo.rewards.final import final_answers
from grpo.rewards.json_values import json_in

_OF_A_SERVER_OF_TOOLS = ("Action", "CallToolAction", "ListToolsAction")  # titles of schemas


class Actions:
    """Reads actions by the server's schema. With one required field, the reply's text is that field's value."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self.are_calls = schema.get("title") in _OF_A_SERVER_OF_TOOLS
        self._fields = {name: field for name, field in schema.get("properties", {}).items() if name != "metadata"}
        self._schema = {key: schema[key] for key in ("required", "$defs") if key in schema}
        needed = schema.get("required") or list(self._fields)
        self._only_field: str | None = needed[0] if len(needed) == 1 else None

    @property
    def instruction(self) -> str:
        """Returns what the model must be told of the form of its replies."""
        if self.are_calls or (self._takes_text and len(self._fields) == 1):
            return ""
        if self._only_field and len(self._fields) == 1 and "$defs" not in self._schema:
            return f"Reply with only the {self._only_field}: {_without_titles(self._fields[self._only_field])}"
        schema = _without_titles({"properties": self._fields} | self._schema)
        return f"Reply with a JSON object that fits this schema: {schema}"

    @property
    def _takes_text(self) -> bool:
        field = self._fields.get(self._only_field or "", {})
        return "enum" not in field and any(one.get("type") == "string" for one in field.get("anyOf", [field]))

    def read(self, reply: str) -> dict[str, Any] | None:
        """Returns the action that the reply gives after any thinking, or None if it gives none or several."""
        answers = final_answers(reply)
        if len(answers) != 1:
            return None
        text = answers[0].strip()
        if self._only_field and self._takes_text and len(self._fields) == 1:  # such as code, which may hold JSON
            return {self._only_field: text}
        values = list(json_in(text))
        objects = [value for value in values if isinstance(value, dict)]
        if not self._only_field:
            return objects[-1] if objects else None
        if objects and self._only_field in objects[-1]:
            return objects[-1]
        return {self._only_field: values[-1] if values and not self._takes_text else text}  # the server reads numbers


def _without_titles(schema: dict[str, Any]) -> str:
    def plain(node: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in node.items() if key != "title" or not isinstance(value, str)}

    return json.dumps(json.loads(json.dumps(schema), object_hook=plain), ensure_ascii=False)


def observation_text(observation: dict[str, Any], show: list[str], is_first: bool) -> str:
    """Returns the fields that hold something: one text as it is, or else a line for each with its name."""
    fields = {name: value for name, value in observation.items() if name != "metadata"}
    metadata = observation.get("metadata") or {}
    if show:
        fields = {name: (metadata | observation).get(name) for name in show}
    elif is_first and not fields:  # a server of tools has nowhere else to put its question
        fields = metadata
    filled = {name: value for name, value in fields.items() if value not in (None, "", [], {})}
    match list(filled.values()):
        case [str(text)]:
            return text
    return "\n".join(f"{name}: {_as_text(value)}" for name, value in filled.items())


def tool_result(observation: dict[str, Any]) -> tuple[bool, str]:
    """Returns whether a call has worked, and its text."""
    match observation:
        case {"error": {"message": cause}} | {"error": str(cause)} if cause:
            return False, str(cause)
        case {"result": {"content": [*parts]} as result} if parts and all(isinstance(part, dict) for part in parts):
            texts = [part.get("text", f"[{part.get('type')}]") for part in parts]
            return not result.get("is_error"), "\n".join(texts)
        case {"result": {"content": [], "data": data}} | {"result": data}:
            return True, _as_text(data)
    return True, observation_text(observation, [], is_first=False)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
