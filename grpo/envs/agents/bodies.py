"""Reads the fields that the APIs share: the tools, the form that the answer must have, and what can't be trained on."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec

from grpo.envs.agents.api import ApiError, Call, Json
from grpo.envs.forms import Form

_IGNORED = ("temperature", "top_p", "top_k", "min_p", "seed", "logprobs", "top_logprobs", "min_tokens")
_PENALTIES = ("presence_penalty", "frequency_penalty", "repetition_penalty")
# Each changes what is sampled in a way that the learner is not told of.
_CONSTRAINTS = ("logit_bias", "allowed_token_ids", "bad_words", "use_beam_search", "grammar")
_OTHER_FORMS = ("guided_regex", "guided_grammar", "structural_tag")
_UNSUPPORTED = ("functions", "audio", "background", "conversation", "suffix", "mcp_servers", "container")
_ANY_OBJECT = {"type": "object"}
_NO_PARAMETERS: Json = {"type": "object", "properties": {}}

_Choices = Annotated[list[str], msgspec.Meta(min_length=1)]


class Function(msgspec.Struct):
    """Describes a tool that a request offers to the model."""

    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None  # its calls must fit the parameters

    def as_tool(self) -> Json:
        parameters = self.parameters or _NO_PARAMETERS  # a request may leave them out, but some templates need them
        described = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": {key: value for key, value in described.items() if value is not None}}


@dataclass(frozen=True)
class ToolChoice:
    """Says which tools an answer may call, and whether it must."""

    mode: Literal["auto", "none", "required"] = "auto"
    names: tuple[str, ...] | None = None  # None for all
    one_call: bool = False


class Format(msgspec.Struct):
    """Says whether an answer is plain text or JSON, and with which schema."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    schema: Json | None = None
    strict: bool | None = None

    def wanted_schema(self) -> Json | None:
        if self.type == "text":
            return None
        return self.schema or _ANY_OBJECT


class _StructuredOutputs(msgspec.Struct):
    choice: _Choices | None = None
    json: str | Json | None = None
    json_object: bool | None = None
    regex: Any = None
    grammar: Any = None
    structural_tag: Any = None


class Body(msgspec.Struct, kw_only=True):
    """Holds the fields that the requests of all APIs have. All but `stream` are vLLM's additions."""

    stream: bool | None = None
    chat_template_kwargs: Json | None = None
    guided_choice: _Choices | None = None
    guided_json: str | Json | None = None
    structured_outputs: _StructuredOutputs | None = None

    def call(self, given: Json, functions: list[Function], choice: ToolChoice, wanted: Format, **parts: Any) -> Call:
        """Returns the call, unless it asks for something that can't be trained on."""
        self._refuse_the_rest(given)
        may_call = 1 if choice.one_call else None
        return Call(
            tools=[function.as_tool() for function in functions],
            form=self._form(functions, choice, wanted),
            may_call=0 if choice.mode == "none" else may_call,
            stream=bool(self.stream),
            ignored=[key for key in (*_IGNORED, *_PENALTIES) if given.get(key) is not None],
            template_args=self.chat_template_kwargs or {},
            **parts,
        )

    def _refuse_the_rest(self, given: Json) -> None:
        constraints = [key for key in (*_CONSTRAINTS, *_OTHER_FORMS) if given.get(key)]
        outputs = self.structured_outputs
        if outputs and (outputs.regex or outputs.grammar or outputs.structural_tag):
            constraints.append("structured_outputs")
        if constraints:
            raise ApiError(
                f"`{constraints[0]}` constrains the sampling in a way that can't be trained on. Leave it out, or ask "
                "for a JSON schema, a list of choices or a tool.",
                "constrained_decoding",
                constraints[0],
            )
        for key in _UNSUPPORTED:
            if given.get(key):
                raise unsupported(key)

    def _form(self, functions: list[Function], choice: ToolChoice, wanted: Format) -> Form | None:
        """Returns what the answer must fit, or None if the model may write anything."""
        choices, schema = self._choices_or_schema(wanted)
        allowed = _allowed(functions, choice)
        must_call = choice.mode == "required"
        limits_calls = must_call or len(allowed) < len(functions) or any(function.strict for function in allowed)
        if not (choices or schema or limits_calls):
            return None
        promises = [function.strict for function in allowed] + ([wanted.strict] if schema else [])
        return Form(
            choices=choices,
            schema=schema,
            tools=tuple(function.name for function in allowed) if functions else None,
            must_call=must_call,
            one_call=choice.one_call,
            lenient=not all(promises),
        )

    def _choices_or_schema(self, wanted: Format) -> tuple[tuple[str, ...], Json | None]:
        outputs = self.structured_outputs or _StructuredOutputs()
        choices = self.guided_choice or outputs.choice
        schema = self.guided_json or outputs.json or wanted.wanted_schema()
        if outputs.json_object and not schema:
            schema = _ANY_OBJECT
        if choices and schema:
            raise ApiError("An answer can't be both one of some choices and JSON. Ask for one of the two.")
        if isinstance(schema, str):
            schema = msgspec.json.decode(schema, type=Json)
        return tuple(choices or ()), schema


def _allowed(functions: list[Function], choice: ToolChoice) -> list[Function]:
    """Returns the tools that the answer may call."""
    if choice.mode == "none":
        return []
    offered = {function.name for function in functions}
    for name in choice.names or ():
        if name not in offered:
            raise ApiError(f"`tool_choice` names {name[:100]!r}, which is not among `tools`.", param="tool_choice")
    allowed = [function for function in functions if choice.names is None or function.name in choice.names]
    if choice.mode == "required" and not allowed:
        raise ApiError("`tool_choice` requires a call, but there is no tool to call.", param="tool_choice")
    return allowed


def openai_tool_choice(given: str | Json | None, is_parallel: bool | None) -> ToolChoice:
    """Reads `tool_choice` as either of OpenAI's APIs has it. Chat completions nest what the Responses API does not."""
    one_call = is_parallel is False
    match given:
        case None:
            return ToolChoice(one_call=one_call)
        case "auto" | "none" | "required":
            return ToolChoice(given, one_call=one_call)
        case {"type": "function"}:
            return ToolChoice("required", (_name_in(given),), one_call=True)
        case {"type": "allowed_tools", "allowed_tools": dict(nested)}:
            return openai_tool_choice({"type": "allowed_tools", **nested}, is_parallel)
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(tools)}:
            return ToolChoice(mode, tuple(map(_name_in, tools)), one_call)
    raise _unknown_tool_choice()


def _name_in(tool: Any) -> str:
    match tool:
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return name
    raise _unknown_tool_choice()


def _unknown_tool_choice() -> ApiError:
    known = "auto, none, required, a function with its name, or allowed_tools with a mode and functions"
    return ApiError(f"`tool_choice` must be {known}.", param="tool_choice")


def unsupported(key: str) -> ApiError:
    return ApiError(f"`{key}` is not supported. Leave it out.", "unsupported_parameter", key)
