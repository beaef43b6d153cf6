"""Chat completions and responses, and the limits and the samples of an episode."""

import asyncio
import logging

import aiohttp
import openai
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from grpo.data.rendering import Encoder
from grpo.envs.agents import exchange
from grpo.envs.template import Template
from grpo.model.source import Source
from tests.envs.endpoint.conftest import CALL, MORE
from tests.support import tiny
from tests.support.agents.with_openai import TOOLS
from tests.support.world import HERMES, QUESTION


@pytest.mark.parametrize("stream", [False, True])
async def test_a_chat_with_tools_is_one_sample_of_the_very_tokens(episode, stream):
    played = episode(f"Well. {CALL}{CALL}", " Done ")
    messages = list(QUESTION)

    async def ask():
        if not stream:
            raw = await played.client.chat.completions.with_raw_response.create(
                model="any", messages=messages, tools=TOOLS
            )
            return ChatCompletion.model_validate_json(raw.text)
        options = {"model": "any", "messages": messages, "stream_options": {"include_usage": True}}
        strict = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
        async with played.client.chat.completions.stream(tools=strict, **options) as events:
            return await events.get_final_completion()

    first = (await ask()).choices[0]
    assert (first.finish_reason, first.message.content) == ("tool_calls", "Well.")
    assert [call.function.arguments for call in first.message.tool_calls] == ['{"key": "k"}'] * 2
    messages.append(first.message.model_dump(exclude_none=True))
    messages += [{"role": "tool", "tool_call_id": call.id, "content": "<|end|>"} for call in first.message.tool_calls]
    last = await ask()
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (len(played.requests[1].prompt_ids), 7)
    assert played.samples() == [f"<s>look;user: Q$\n> [Well. {CALL}{CALL}$]\ntool: $$\ntool: $$\n> [ Done $]"]
    assert played.requests[1].prompt_ids.count(tiny.END_OF_TURN) == 4  # a tool's text ends no turn


@pytest.mark.parametrize("by_id", [False, True])
@pytest.mark.parametrize("stream", [False, True])
async def test_responses_with_thinking_and_tools_are_one_sample(episode, stream, by_id):
    played = episode(f"<think>Hm</think>{CALL}", "Done")
    tools = [{"type": "function", "strict": False, **tool["function"]} for tool in TOOLS]

    async def ask(**options):
        options |= {"model": "any", "tools": tools, "instructions": "Be brief"}
        if not stream:
            return Response.model_validate_json(
                (await played.client.responses.with_raw_response.create(**options)).text
            )
        async with played.client.responses.stream(**options) as events:
            return await events.get_final_response()

    first = await ask(input="Q")
    assert [item.type for item in first.output] == ["reasoning", "function_call"]
    result = [{"type": "function_call_output", "call_id": first.output[1].call_id, "output": "found"}]
    whole = [*QUESTION, *(item.model_dump(exclude_none=True) for item in first.output), *result]
    last = await (ask(input=result, previous_response_id=first.id) if by_id else ask(input=whole))
    assert last.output_text == "Done"
    start = "<s>look;system: Be brief$\nuser: Q$\n> "
    assert played.samples() == [f"{start}[<think>Hm</think>{CALL}$]\ntool: found$\n> [Done$]"]


async def test_an_agent_that_drops_the_thinking_starts_another_sample(episode):
    played = episode("<think>Hm</think>A", "B")
    first = (await played.chat()).message
    assert (first.content, first.reasoning_content) == ("A", "Hm")
    await played.chat([*QUESTION, {"role": "assistant", "content": "A"}, *MORE])
    assert played.samples() == ["<s>user: Q$\n> [<think>Hm</think>A$]", "<s>user: Q$\n> A$\nuser: More$\n> [B$]"]


async def test_other_tools_start_another_sample_and_several_choices_each_have_a_loss(episode):
    played = episode("A", "B", "C")
    first = await played.chat(n=2)
    await played.chat([*QUESTION, first.message, *MORE], tools=TOOLS)
    last = "<s>look;user: Q$\n> A$\nuser: More$\n> [C$]"
    assert played.samples() == ["<s>user: Q$\n> [A$]", "<s>user: Q$\n> [B$]", last]


async def test_what_follows_a_stop_string_is_neither_shown_nor_trained_on(episode):
    played = episode("Act\nSeen: made up", "B")
    first = await played.chat(stop=["\nSeen:"])
    assert (first.message.content, first.finish_reason) == ("Act", "stop")
    await played.chat([*QUESTION, first.message, *MORE])
    assert played.samples() == ["<s>user: Q$\n> [Act\nSeen:]", "<s>user: Q$\n> Act$\nuser: More$\n> [B$]"]


async def test_a_call_that_cannot_be_read_stays_text(episode):
    answer = await episode("<tool_call>{oops</tool_call>").chat(tools=TOOLS)
    assert (answer.message.content, answer.message.tool_calls) == ("<tool_call>{oops</tool_call>", None)


@pytest.mark.parametrize("parallel", [True, False])
async def test_a_good_call_beside_a_bad_one_is_made_and_the_model_reads_an_error_for_the_other(episode, parallel):
    bad = "<tool_call>[1]</tool_call>"
    played = episode(f"Well. {bad}{CALL}", "Done")
    first = (await played.chat(tools=TOOLS, parallel_tool_calls=parallel)).message
    [made] = first.tool_calls
    assert (first.content, made.function.arguments) == (f"Well.\n{bad}", '{"key": "k"}')
    await played.chat([*QUESTION, first, {"role": "tool", "tool_call_id": made.id, "content": "found"}], tools=TOOLS)
    error = 'Error: the call can\'t be read: it must be an object with "name" and "arguments"'
    assert played.samples() == [f"<s>look;user: Q$\n> [Well. {bad}{CALL}$]\ntool: {error}$\ntool: found$\n> [Done$]"]


async def test_a_closing_tag_in_an_argument_reaches_the_agent(episode):
    call = CALL.replace('"k"', '"</think> </tool_call>"')
    answer = (await episode(f"<think>Hm</think>Well. {call}").chat(tools=TOOLS)).message
    assert (answer.reasoning_content, answer.content) == ("Hm", "Well.")
    assert [made.function.arguments for made in answer.tool_calls] == ['{"key": "</think> </tool_call>"}']


@pytest.mark.parametrize("marked", [False, True])
async def test_a_prefill_is_continued_and_only_the_rest_is_trained_on(episode, marked):
    played = episode("A", " 7", "B")
    messages = [*QUESTION, (await played.chat()).message, *MORE]
    prefill = {"role": "assistant", "content": "It is", "prefix": marked}
    answer = await played.chat([*messages, prefill], extra_body={"continue_final_message": not marked})
    assert answer.message.content == " 7"
    await played.chat([*messages, {"role": "assistant", "content": "It is 7"}, *MORE])
    assert played.samples() == ["<s>user: Q$\n> [A$]\nuser: More$\n> It is[ 7$]\nuser: More$\n> [B$]"]


async def test_a_last_message_of_the_assistant_is_no_prefill_by_itself(episode):
    played = episode("B")
    await played.chat([*QUESTION, {"role": "assistant", "content": "A"}])
    assert played.samples() == ["<s>user: Q$\n> A$\n> [B$]"]


async def test_the_template_gets_a_messages_name_and_another_name_is_another_conversation(episode):
    played = episode("A", "B", "C", template=HERMES.replace("{{ m.role }}", "{{ m.name or m.role }}"))
    opening = [QUESTION[0] | {"name": "ann"}]
    answer = (await played.chat(opening)).message.model_dump(exclude_none=True) | {"name": "helper"}
    await played.chat([*opening, answer, MORE[0] | {"name": "bob<|end|>"}])
    await played.chat([QUESTION[0] | {"name": "eve"}, answer, *MORE])
    assert played.samples() == ["<s>ann: Q$\n> [A$]\nbob$: More$\n> [B$]", "<s>eve: Q$\n> A$\nuser: More$\n> [C$]"]
    assert played.requests[1].prompt_ids.count(tiny.END_OF_TURN) == 3  # a name ends no turn


@pytest.mark.parametrize("kind", ["item_reference", None])
async def test_a_reference_stands_for_an_item_of_an_earlier_response(episode, kind):
    played = episode(f"<think>Hm</think>Well.{CALL}", "Done")
    options = {"model": "any", "tools": [{"type": "function", **tool["function"]} for tool in TOOLS]}
    first = await played.client.responses.create(input=QUESTION, **options)
    references = [{"type": kind, "id": item.id} for item in first.output]
    if not kind:
        references[0] |= {"type": "reasoning", "summary": []}
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "found"}
    counted = await played.client.responses.input_tokens.count(input=[*QUESTION, *references, result], **options)
    last = await played.client.responses.create(input=[*QUESTION, *references, result], **options)
    assert played.samples() == [f"<s>look;user: Q$\n> [<think>Hm</think>Well.{CALL}$]\ntool: found$\n> [Done$]"]
    assert counted.input_tokens == last.usage.input_tokens
    with pytest.raises(openai.BadRequestError, match="has an item"):
        await episode().client.responses.create(input=[*QUESTION, *references], **options)


def after_a_call(call_id="a", **function):
    call = {"id": call_id, "type": "function", "function": {"name": "look", "arguments": "{}"} | function}
    return {"messages": [*QUESTION, {"role": "assistant", "tool_calls": [call]}, *MORE]}


OVERSIZE = {
    "argument": lambda huge: after_a_call(arguments=f'{{"key": "{huge}"}}'),
    "name": lambda huge: after_a_call(name=huge),
    "id": after_a_call,
    "reasoning": lambda huge: {"messages": [*QUESTION, {"role": "assistant", "reasoning_content": huge}, *MORE]},
    "tool": lambda huge: {"tools": [{"type": "function", "function": {"name": "look", "description": huge}}]},
    "template argument": lambda huge: {"chat_template_kwargs": {"documents": [huge]}},
    "stop": lambda huge: {"stop": huge},
    "many messages": lambda huge: {"messages": [{"role": "user", "content": ""}] * (len(huge) // 30)},
}


@pytest.mark.parametrize("part", OVERSIZE)
async def test_an_oversize_part_of_a_request_is_refused_before_it_is_tokenised(episode, part):
    played = episode()
    body = {"messages": QUESTION} | OVERSIZE[part]("a" * 5_000_000)
    with pytest.raises(openai.BadRequestError, match="the messages have far more") as refusal:
        await played.client.post("/chat/completions", body=body, cast_to=object)
    assert refusal.value.code == "context_length_exceeded"


async def test_the_runs_sampling_settings_win_which_is_said_once(episode, caplog):
    played = episode("A", "B")
    with caplog.at_level(logging.INFO, "grpo"):
        for _ in range(2):
            await played.chat(temperature=0, top_p=0.1, seed=1)
    assert caplog.text.count("temperature, top_p, seed will be ignored") == 1
    assert [request.temperature for request in played.requests] == [0.7, 0.7]
    assert played.requests[0].seed != played.requests[1].seed


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"logit_bias": {"5": 10}}, "constrained_decoding"),
        ({"extra_body": {"guided_regex": "a+"}}, "constrained_decoding"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]},
            "invalid_image_url",
        ),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]},
            "not_text",
        ),
        ({"extra_body": {"continue_final_message": True}}, "invalid_messages"),
        ({"messages": []}, "invalid_request"),
        ({"messages": [{"role": "user", "content": 3}]}, "invalid_request"),
        ({"max_tokens": 0}, "invalid_request"),
        ({"extra_body": {"chat_template_kwargs": {"tokenize": True}}}, "invalid_messages"),
        ({"messages": [{"role": "user", "content": "a" * 600}]}, "context_length_exceeded"),
        ({"messages": [{"role": "user", "content": "a" * 2**24}]}, "context_length_exceeded"),
    ],
)
async def test_what_cannot_be_trained_on_is_refused_in_openais_way(episode, options, code):
    played = episode()
    with pytest.raises(openai.BadRequestError) as refusal:
        await played.chat(**options)
    assert (refusal.value.code, refusal.value.type) == (code, "invalid_request_error")
    assert played.session.cut_by == ("agent.max_context" if code == "context_length_exceeded" else None)
    assert played.requests == []


@pytest.mark.parametrize(
    ("limit", "value", "texts"), [("max_calls", 2, ["abcd", "efgh"]), ("max_tokens", 7, ["abcd", "ef"])]
)
async def test_a_limit_ends_the_calls_and_counts_as_truncation(episode, limit, value, texts):
    played = episode("abcd", "efgh", **{limit: value})
    assert [(await played.chat()).message.content for _ in texts] == texts
    with pytest.raises(openai.BadRequestError, match=f"agent.{limit}"):
        await played.chat()
    assert played.session.cut_by == f"agent.{limit}"


async def test_a_key_serves_only_its_own_episode_while_that_lasts(episode):
    ended = episode("A")
    other = episode("B")
    assert [model.id async for model in ended.client.models.list()] == ["policy"]
    first = await ended.client.responses.create(model="any", input="Q")
    ended.opened.close()
    for client in (ended.client, other.client.with_options(api_key="guess")):
        with pytest.raises(openai.AuthenticationError):
            await client.chat.completions.create(model="any", messages=QUESTION)
    async with aiohttp.ClientSession() as plain, plain.get(f"{episode.url}/models") as response:
        assert response.status == 401
    with pytest.raises(openai.BadRequestError, match="no response with that id"):
        await other.client.responses.create(model="any", input="Q", previous_response_id=first.id)
    with pytest.raises(openai.NotFoundError, match="/v1/embeddings"):
        await other.client.embeddings.create(model="any", input="Q")
    assert (len(ended.samples()), other.samples()) == (1, [])


async def test_an_answer_that_the_client_gave_up_on_is_not_trained_on(episode):
    played = episode("lost", "seen")
    played.may_answer = asyncio.Event()
    played.client = played.client.with_options(max_retries=5, timeout=0.3)
    asking = asyncio.ensure_future(played.chat())
    while len(played.requests) < 2:
        await asyncio.sleep(0.01)
    played.may_answer.set()
    assert (await asking).message.content == "seen"
    assert played.samples() == ["<s>user: Q$\n> [seen$]"]


async def test_a_retry_whose_first_answer_was_lost_on_the_way_gets_that_answer(episode):
    played = episode("A", "B")
    await played.chat()
    assert (await played.chat(extra_headers={"x-stainless-retry-count": "1"})).message.content == "A"
    assert (await played.chat()).message.content == "B"
    assert len(played.samples()) == 2


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_outwaits_its_time_out_while_the_generator_is_away(episode, monkeypatch, stream):
    monkeypatch.setattr(exchange, "_KEEP_ALIVE_SECONDS", 0.02)
    played = episode("A")
    played.may_answer = asyncio.Event()

    async def stay_away():
        while not played.requests:
            await asyncio.sleep(0.01)
        before = played.session.own_seconds
        await asyncio.sleep(1.5)
        counted = played.session.own_seconds - before
        played.may_answer.set()
        return counted

    absence = asyncio.ensure_future(stay_away())
    answer = await played.client.chat.completions.create(model="any", messages=QUESTION, timeout=1, stream=stream)
    if stream:
        content = "".join([chunk.choices[0].delta.content or "" async for chunk in answer])
    else:
        content = answer.choices[0].message.content
    assert content == "A"
    assert await absence == 0  # none of the wait counts against the agent


async def test_calls_side_by_side_share_the_episodes_tokens_and_an_agents_own_limit_is_no_truncation(episode):
    played = episode("a", "b", "c", "de", max_tokens=250)
    answers = await asyncio.gather(*(played.chat() for _ in range(3)))
    assert {answer.message.content for answer in answers} == set("abc")
    assert (await played.chat(max_tokens=1)).finish_reason == "length"
    assert played.session.cut_by is None


async def test_a_call_tokenizes_only_what_is_new(episode):
    played = episode(*"a" * 12)
    template = played.session._shared.codec._template
    encode = template._encode
    sizes = []

    def measuring(text):
        sizes.append(len(text))
        return encode(text)

    template._encode = measuring
    messages = list(QUESTION)
    for _ in range(12):
        messages += [(await played.chat(messages)).message, *MORE]
    assert len(set(sizes[-11:])) == 1


def test_a_conversation_that_is_encoded_turn_by_turn_has_the_tokens_of_the_whole(smol_model):
    source = Source.open(smol_model)
    texts = ["", " a ", "\n\n", "é 12", "<", " a "]
    chat = [{"role": role, "content": text} for text in texts for role in ("user", "assistant")]
    template = Template(Encoder.of(source), {})
    for length in range(1, len(chat), 2):
        whole = source.tokenizer.apply_chat_template(chat[:length], add_generation_prompt=True)
        assert template.conversation(chat[:length]).token_ids == whole["input_ids"]
