"""Streams arrive while they are sampled, and their pieces add up to the answer that would have come whole."""

import asyncio
import contextlib
import random
from dataclasses import replace

import aiohttp
import anthropic
import openai.types.responses
import pydantic
import pytest
import tokenizers
import transformers

from grpo.data.rendering import Encoder
from grpo.envs.agents import chat_api
from grpo.envs.agents.answers import Draft
from grpo.envs.agents.codec import Codec
from grpo.envs.decoding import Decoder, GrowingText
from grpo.envs.forms import Grammars
from grpo.generator.protocol import Request
from grpo.types import Completion
from tests.envs.endpoint.conftest import CALL, MORE
from tests.support import tiny
from tests.support.agents.with_openai import PARAMETERS, TOOLS
from tests.support.world import HERMES, QUESTION, STOPS, template

AS_JSON = '{{ {"name": f.name, "arguments": f.arguments} | tojson }}'
BARE_CALL = '{"name": "look", "arguments": {"key": "k"}}'
# For each: the template, its special tokens, and a call.
MODELS = {
    "tags as text": (HERMES, [], CALL),
    "tags as tokens": (HERMES, ["<tool_call>", "</tool_call>", "<think>", "</think>"], CALL),
    "opens the thinking": (HERMES + "{% if add_generation_prompt %}<think>\n{% endif %}", [], CALL),
    "mistral": (template(f"[TOOL_CALLS]{AS_JSON}"), ["[TOOL_CALLS]"], f"[TOOL_CALLS]{BARE_CALL}"),
    "llama": (template(AS_JSON), [], BARE_CALL),
}
PIECES = ["a", "b", " ", "\n", "é", "😀", "<", "<s>", "<thi", "</thi", "<think>", "</think>", "</think>", "<|return|>"]
PIECES += ["<tool", "<tool_call>[1]</tool_call>", "{", '"', "ST", "STOP", "TO"]


@pytest.mark.parametrize("model", MODELS)
def test_the_pieces_of_any_text_add_up_to_the_whole_answer(model):
    chat_template, specials, call = MODELS[model]
    tokenizer = tiny.tokenizer(chat_template)
    tokenizer.add_tokens(specials, special_tokens=True)
    encoder = Encoder(tokenizer, STOPS)
    codec = Codec(encoder, {}, Grammars(encoder))
    chance = random.Random(0)
    early = 0
    with_calls = 0
    for _ in range(600):
        body = {"messages": QUESTION, "tools": chance.choice([TOOLS, TOOLS, None])}
        body["stop"] = chance.choice([None, None, ["STOP", "TO\n", "k>b"]])
        if chance.random() < 0.1:
            body["messages"] = [*QUESTION, {"role": "assistant", "content": "So", "prefix": True}]
        [asked] = chat_api.read(body, {})
        prompt_ids = codec.encode(asked, None, asked.messages).token_ids
        reader = codec.reader(asked, Request(prompt_ids, 1, 999, 1.0, STOPS, 0, stop=tuple(asked.stop)))
        text = chance.choice(["", "<think>"]) + "".join(chance.choices([*PIECES, call], k=chance.randrange(9)))
        token_ids = tokenizer.encode(f"{text}{chance.choice(['', call])}<|end|>", add_special_tokens=False)
        token_ids = token_ids[: chance.choice([None, None, chance.randrange(1, len(token_ids) + 1)])]
        reason = "stop" if token_ids[-1] in STOPS else "length"
        answer = reader.answer(Completion(prompt_ids, token_ids, [0.0] * len(token_ids), reason, 0))

        draft = Draft(reader)
        pieces = []
        for token in token_ids:
            draft.extend([token])
            pieces += draft.next_pieces() if chance.random() < 0.8 else []
        early += bool(pieces)
        with_calls += "tool_calls" in answer.message
        pieces += draft.last_pieces(answer)
        for key in ("reasoning_content", "content"):
            assert "".join(piece for of, piece in pieces if of == key) == answer.message.get(key, ""), (text, body)
        assert pieces == sorted(pieces, key=lambda piece: piece[0] == "content")
    assert early > 300
    assert with_calls > 5


def test_sentencepieces_spaces_and_bytes_survive_a_stream():
    pieces = ["▁a", "▁", "<0x0A>", "<0xC3>", "<0xA9>"]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({piece: id_ for id_, piece in enumerate(pieces)}))
    steps = tokenizers.decoders
    backend.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)])
    growing = GrowingText(Decoder(transformers.PreTrainedTokenizerFast(tokenizer_object=backend), frozenset()), [])
    texts = [growing.extend([token]) for token in (0, 0, 3, 4, 2, 1, 1, 0)]
    assert texts == ["a", "a a", "a a", "a aé", "a aé\n", "a aé\n ", "a aé\n  ", "a aé\n   a"]


def of_a_chat(event):
    [choice] = openai.types.chat.ChatCompletionChunk.model_validate(event, strict=True).choices
    arguments = [call.function.arguments for call in choice.delta.tool_calls or ()]
    return choice.delta.content or getattr(choice.delta, "reasoning_content", None) or "".join(arguments)


def of_a_completion(event):
    event["choices"][0]["finish_reason"] = "stop"  # OpenAI sends null too, which its type does not allow
    return openai.types.Completion.model_validate(event, strict=True).choices[0].text


def of_a_response(event, adapter=pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent)):  # noqa: B008
    return getattr(adapter.validate_python(event, strict=True), "delta", "")


def of_a_message(event, adapter=pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent)):  # noqa: B008
    delta = getattr(adapter.validate_python(event, strict=True), "delta", None)
    return "".join(getattr(delta, key, "") for key in ("text", "thinking", "partial_json"))


APIS = {
    "chat/completions": ({"messages": QUESTION, "tools": TOOLS}, of_a_chat),
    "completions": ({"prompt": "Q"}, of_a_completion),
    "responses": ({"input": "Q", "tools": [{"type": "function", **TOOLS[0]["function"]}]}, of_a_response),
    "messages": ({"messages": QUESTION, "tools": [{"name": "look", "input_schema": PARAMETERS}]}, of_a_message),
}


@pytest.mark.parametrize("route", APIS)
async def test_text_arrives_before_the_sampling_ends_in_events_of_the_official_types(episode, route):
    beginning = "<think>Hm</think>Well"
    played = episode(f"{beginning}. {CALL}")
    played.pause_after(beginning)
    body, text_of = APIS[route]
    received = ""
    async for event in played.events(route, **body):
        received += text_of(event)
        if received.endswith("Well"):
            played.may_answer.set()
    assert received == (f"{beginning}. {CALL}" if route == "completions" else 'HmWell.{"key": "k"}')
    assert played.samples()[0].endswith(f"[{beginning}. {CALL}$]")


@pytest.mark.parametrize("text", ["", "<think>Hm", f"<think></think>{CALL}", f"<think>Hm</think>A{CALL}{CALL}"])
async def test_the_clients_put_a_stream_together_as_the_whole_answer(episode, text):
    played = episode(*[text] * 4)

    def plain(items):
        return [item.model_dump(exclude={"id", "call_id", "signature"}, exclude_none=True) for item in items]

    options = {"model": "any", **APIS["responses"][0]}
    stream = await played.client.responses.create(stream=True, **options)
    items = [event.item async for event in stream if event.type == "response.output_item.done"]
    assert plain(items) == plain((await played.client.responses.create(**options)).output)
    async with played.anthropic.messages.stream(model="any", max_tokens=200, **APIS["messages"][0]) as events:
        streamed = await events.get_final_message()
    whole = await played.message(**APIS["messages"][0])
    assert plain([*streamed.content, streamed.usage]) == plain([*whole.content, whole.usage])
    assert streamed.stop_reason == whole.stop_reason


async def test_the_choices_of_a_stream_stay_apart(episode):
    played = episode("ab", "cd")
    played.pause_after("a")
    texts = ["", ""]
    async for event in played.events("chat/completions", messages=QUESTION, n=2):
        texts[event["choices"][0]["index"]] += of_a_chat(event)
        if all(texts):
            played.may_answer.set()
    assert texts == ["ab", "cd"]


@pytest.mark.parametrize(("sent", "rows"), [("Well", ["<s>user: Q$\n> [Well]"]), ("", [])])
async def test_of_a_stream_that_the_agent_leaves_only_what_was_sent_is_trained_on(episode, sent, rows):
    played = episode("Well, and more", "B")
    played.pause_after(sent)
    async with contextlib.aclosing(played.events("chat/completions", messages=QUESTION)) as events:
        async for event in events:
            if of_a_chat(event) == sent:
                break
    rest_of_the_stream = played.may_answer
    played.may_answer = None
    await played.chat(MORE)
    played.opened.close()
    rest_of_the_stream.set()
    await played.session.settle()
    assert played.samples() == [*rows, "<s>user: More$\n> [B$]"]


async def test_a_stream_that_the_generator_begins_anew_is_broken_off_and_not_trained_on(episode):
    played = episode("Well")
    played.pause_after("We")
    generate = played.generate

    async def begin_anew(request):
        [lost] = await generate(request)
        return [replace(lost, token_ids=played.encode("Else<|end|>"))]

    async def read():
        async for event in played.events("chat/completions", messages=QUESTION):
            if of_a_chat(event):
                played.may_answer.set()

    played.generate = begin_anew
    with pytest.raises(aiohttp.ClientPayloadError):
        await read()
    played.opened.close()
    await asyncio.wait_for(played.session.settle(), 60)
    assert played.samples() == []


async def test_a_retry_of_a_stream_gets_the_first_trys_answer(episode):
    played = episode("<think>Hm</think>A", "B")
    for retries in "01":
        options = {"model": "any", "messages": QUESTION, "extra_headers": {"x-stainless-retry-count": retries}}
        async with played.anthropic.messages.stream(max_tokens=200, **options) as events:
            assert await events.get_final_text() == "A"
    assert len(played.samples()) == 1
