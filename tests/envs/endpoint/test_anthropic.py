"""Anthropic's Messages API, with its own client."""

import base64
import io

import anthropic
import PIL.Image
import pytest

from grpo.data.rendering import Encoder
from grpo.model.source import Source
from tests.envs.endpoint.conftest import CALL, MORE
from tests.support import vision
from tests.support.agents.with_openai import PARAMETERS
from tests.support.world import HERMES, QUESTION

CACHED = {"cache_control": {"type": "ephemeral"}}
TOOLS = [{"name": "look", "description": "Looks a key up.", "input_schema": PARAMETERS, **CACHED}]


def text(words):
    return {"type": "text", "text": words}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def result(call, content, **more):
    return {"type": "tool_result", "tool_use_id": call.id, "content": content, **more}


@pytest.mark.parametrize("beta", [False, True])
@pytest.mark.parametrize("stream", [False, True])
async def test_thinking_and_tools_that_are_sent_back_are_one_sample(episode, stream, beta):
    played = episode(f"<think>Hm</think>Well. {CALL}{CALL}", "Done")
    api = played.anthropic.beta.messages if beta else played.anthropic.messages
    system = [text("x-anthropic-billing-header: 1"), text("Be"), text("brief") | CACHED]
    options = {"model": "any", "system": system, "tools": TOOLS, "thinking": {"type": "adaptive"}}
    options |= {"betas": ["any-2025-01-01"]} if beta else {}

    async def ask(messages):
        if not stream:
            return await api.create(messages=messages, max_tokens=200, **options)
        async with api.stream(messages=messages, max_tokens=200, **options) as events:
            return await events.get_final_message()

    first = await ask(QUESTION)
    thought, said, good, bad = first.content
    assert (thought.thinking, said.text, good.name, good.input) == ("Hm", "Well.", "look", {"key": "k"})
    assert (first.stop_reason, bool(thought.signature)) == ("tool_use", True)
    results = user(result(good, [text("found") | CACHED]), result(bad, "gone", is_error=True), text("So?"))
    messages = [*QUESTION, {"role": "assistant", "content": first.content}, results]
    counted = await api.count_tokens(messages=messages, **options)
    last = await ask(messages)
    assert (last.content[0].text, last.stop_reason, last.usage.output_tokens) == ("Done", "end_turn", 5)
    assert counted.input_tokens == last.usage.input_tokens == len(played.requests[1].prompt_ids)
    assert played.samples() == [
        f"<s>look;system: Be\nbrief$\nuser: Q$\n> [<think>Hm</think>Well. {CALL}{CALL}$]\n"
        "tool: found$\ntool: Error: gone$\nuser: So?$\n> [Done$]"
    ]


async def test_each_failed_call_of_a_tool_counts_once(episode):
    unknown = CALL.replace("look", "leap")
    played = episode(f"{CALL}{unknown}<tool_call>[1]</tool_call>", "A", "B")
    first = await played.message(tools=TOOLS)
    assert (played.session.tool_calls, played.session.tool_errors) == (3, 2)
    results = user(*(result(block, "no", is_error=True) for block in first.content[1:]))
    for _ in range(2):
        await played.message([*QUESTION, {"role": "assistant", "content": first.content}, results], tools=TOOLS)
    assert (played.session.tool_calls, played.session.tool_errors) == (3, 3)


async def test_a_last_message_of_the_assistant_is_a_prefill(episode):
    played = episode("Hm</thinking>7", "B")
    messages = [*QUESTION, {"role": "assistant", "content": "<thinking>"}]
    first = await played.message(messages)
    assert [block.text for block in first.content] == ["Hm</thinking>7"]
    await played.message([*messages, {"role": "assistant", "content": first.content}, *MORE])
    assert played.samples() == ["<s>user: Q$\n> <thinking>[Hm</thinking>7$]\nuser: More$\n> [B$]"]


async def test_an_answer_says_why_it_ended(episode):
    played = episode("one;two.", "three", "")
    stopped = await played.message(stop_sequences=[".", ";"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("one", "stop_sequence", ";")
    cut = await played.message(max_tokens=2)
    assert (cut.content[0].text, cut.stop_reason) == ("th", "max_tokens")
    assert (await played.message()).content[0].text == ""


@pytest.mark.parametrize(
    ("options", "arguments", "switch"),
    [
        ({}, {}, "False"),
        ({"thinking": {"type": "disabled"}}, {}, "False"),
        ({"thinking": {"type": "enabled", "budget_tokens": 100}}, {}, "True"),
        ({"thinking": {"type": "adaptive"}}, {"enable_thinking": False}, "False"),
        ({}, {"enable_thinking": True}, "True"),
    ],
)
async def test_the_model_thinks_when_asked_to_unless_the_config_decides(episode, options, arguments, switch):
    played = episode("A", template=HERMES + "{{ enable_thinking }}", arguments=arguments)
    await played.message(**options)
    assert played.samples() == [f"<s>user: Q$\n> {switch}[A$]"]


async def test_documents_of_text_are_read(episode):
    played = episode("A")
    plain = {"type": "document", "title": "T", "source": {"type": "text", "media_type": "text/plain", "data": "a"}}
    listed = {"type": "document", "source": {"type": "content", "content": [text("b")]}}
    found = {"type": "search_result", "title": "U", "source": "wiki", "content": [text("c")]}
    await played.message([user(plain, listed), user(found)])
    assert played.samples() == ["<s>user: T\na\nb\nU\nwiki\nc$\n> [A$]"]


async def test_images_of_the_user_and_of_a_tool_reach_the_model(episode, tmp_path):
    parts = "{% for p in m.content %}{{ p if p is string else p.text or 'IMAGE' }}{% endfor %}"
    source = Source.open(str(vision.save(tmp_path, "qwen3_vl", template=HERMES.replace("{{ m.content }}", parts))))
    played = episode(CALL, "Done", encoder=Encoder.of(source))

    def image(colour):
        file = io.BytesIO()
        PIL.Image.new("RGB", (32, 32), colour).save(file, "PNG")
        data = base64.b64encode(file.getvalue()).decode()
        return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}

    messages = [user(image("red"), text("Q"))]
    first = await played.message(messages, tools=TOOLS)
    messages += [{"role": "assistant", "content": first.content}, user(result(first.content[0], [image("blue")]))]
    await played.message(messages, tools=TOOLS)
    assert len({attachment.digest for attachment in played.requests[1].media}) == 2
    assert len(played.samples()) == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"messages": [user(text("a" * 600))]}, "prompt is too long"),
        ({"messages": [user()]}, "no content"),
        ({"messages": [{"role": "assistant", "content": "A"}]}, "follow another"),
        ({"messages": [user({"type": "image", "source": {"type": "url", "url": "x"}})]}, "No image is fetched"),
        ({"messages": [user({"type": "image", "source": {"type": "base64", "data": ""}})]}, "takes no images"),
        ({"messages": [user({"type": "document", "source": {"type": "base64", "data": ""}})]}, "type document"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "leap"}}, "leap"),
        ({"max_tokens": 0}, "max_tokens"),
    ],
)
async def test_a_refusal_has_anthropics_shape(episode, options, cause):
    with pytest.raises(anthropic.BadRequestError, match=cause) as refusal:
        await episode().message(**options)
    assert anthropic.types.ErrorResponse.model_validate(refusal.value.body).error.type == "invalid_request_error"


async def test_more_tokens_than_the_context_holds_are_counted_and_cut_nothing(episode):
    played = episode(max_calls=1)
    for _ in range(25):
        counted = await played.anthropic.messages.count_tokens(model="any", messages=[user(text("a" * 9000))])
    assert counted.input_tokens == 9010
    with pytest.raises(anthropic.BadRequestError, match="1,000,000 characters"):
        await played.anthropic.messages.count_tokens(model="any", messages=[user(text("a" * 2_000_000))])
    assert (played.session.cut_by, played.session.is_looping) == (None, False)


async def test_the_models_are_listed_under_either_address_for_the_episodes_key(episode):
    played = episode()
    for url in (episode.url, episode.url.removesuffix("/v1")):
        client = played.anthropic.with_options(base_url=url)
        assert [model.id async for model in client.models.list()] == ["policy"]
        assert (await client.models.retrieve("claude")).id == "policy"
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        await played.anthropic.with_options(api_key="guess").models.list()
    assert refusal.value.body["error"]["type"] == "authentication_error"
