"""Plain completions, of text and of tokens."""

import openai
import pytest

from tests.support import tiny

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the client calls this API


async def complete(played, prompt, **options):
    return await played.client.completions.create(model="any", prompt=prompt, **options)


async def test_a_text_that_grows_by_each_answer_is_one_sample(episode):
    played = episode(" <think>Act\nSeen: made up", "Done")
    [first] = (await complete(played, "Q:", stop="\nSeen:")).choices
    assert (first.text, first.finish_reason) == (" <think>Act", "stop")
    assert played.requests[0].stop == ("\nSeen:",)
    await complete(played, f"Q:{first.text}\nSeen: 7\n")
    assert played.samples() == ["<s>Q:[ <think>Act\nSeen:] 7\n[Done$]"]


@pytest.mark.parametrize(("end", "rows"), [("<|end|>", ["<s>Q[A$]R[B$]"]), ("", ["<s>Q[A$]", "<s>QAR[B$]"])])
async def test_a_text_goes_on_from_an_answer_only_if_it_has_its_stop_token(episode, end, rows):
    played = episode("A", "B")
    await complete(played, "<s>Q")
    await complete(played, f"<s>QA{end}R")
    assert played.samples() == rows


async def test_tokens_are_read_as_they_are_and_can_be_asked_for(episode):
    played = episode("AB", "C")
    prompt = played.encode("Q")
    [first] = (await complete(played, prompt, max_tokens=1, extra_body={"return_token_ids": True})).choices
    assert (first.text, first.finish_reason) == ("A", "length")
    await complete(played, prompt + first.token_ids)
    assert played.samples() == ["Q[AC$]"]
    assert played.session.history.transcript()[0]["messages"][0] == {"role": "user", "content": "Q"}


async def test_several_prompts_with_several_choices_are_answered_in_order(episode):
    played = episode(*"abcd")
    answer = await complete(played, ["Q", "RR"], n=2, echo=True)
    assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(["Qa", "Qb", "RRc", "RRd"]))
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (5, 8)
    assert len(played.samples()) == 4


async def test_prompts_beyond_a_limit_leave_no_answer_of_the_others(episode):
    played = episode("a", max_calls=1)
    with pytest.raises(openai.BadRequestError, match=r"agent\.max_calls"):
        await complete(played, ["Q", "R"])
    assert played.samples() == []


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        ([[5], []], {}, "empty"),
        ([tiny.VOCABULARY], {}, "from 0 to 259"),
        ([-1], {}, "from 0 to 259"),
        ([5, "a"], {}, "can't be read"),
        ([5], {"echo": True}, "echo"),
        ("Q", {"best_of": 2}, "best_of"),
        ("Q", {"suffix": "end"}, "suffix"),
        ("Q" * 600, {}, "maximum context length"),
    ],
)
async def test_a_prompt_that_cannot_be_completed_is_refused(episode, prompt, options, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        await complete(episode(), prompt, **options)
