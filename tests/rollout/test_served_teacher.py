import asyncio
import contextlib
import math

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from grpo.config import SupervisorConfig, TeacherConfig
from grpo.errors import RunError
from grpo.model import token_sets
from grpo.rollout.served_teacher import ServedTeacher
from grpo.types import Completion, Episode
from tests.support import tiny


async def test_a_request_that_the_teacher_leaves_unanswered_is_sent_again(supervisor):
    prompts = []

    async def complete(request):
        prompt = (await request.json())["prompt"]
        prompts.append(prompt)
        if len(prompts) == 1:
            await asyncio.Event().wait()
        places = [{str(token): {"logprob": -token}} for token in prompt]
        return web.json_response({"choices": [{"prompt_logprobs": places}]})

    app = web.Application()
    app.router.add_post("/v1/completions", complete)
    episode = Episode(completions=[Completion([1, 2], [3, 4], [-0.5, -0.5], "stop", 0)])
    async with TestServer(app, host="127.0.0.1") as server:
        config = TeacherConfig(url=str(server.make_url("")))
        async with ServedTeacher(config, SupervisorConfig(stall_timeout=2), supervisor) as teacher:
            await teacher.grade([episode])
    assert prompts == [[1, 2, 3, 4]] * 2
    assert list(episode.completions[0].arrays["teacher_logprobs"]) == [-3, -4]


@contextlib.asynccontextmanager
async def teacher_with(rows, supervisor, sign=-1):
    """Yields a teacher whose server, like vLLM, refuses an id beyond its embeddings. The policy has 400 rows."""
    tokenizer = tiny.tokenizer()

    async def models(_):
        return web.json_response({"data": [{"id": "teacher"}]})

    async def detokenize(request):
        return web.json_response({"prompt": tokenizer.decode((await request.json())["tokens"])})

    async def complete(request):
        prompt = (await request.json())["prompt"]
        if max(prompt) >= rows:
            return web.json_response({"error": "out of vocabulary"}, status=400)
        places = [{str(token): {"logprob": sign * token}} for token in prompt]
        return web.json_response({"choices": [{"prompt_logprobs": places}]})

    app = web.Application()
    app.add_routes([web.get("/v1/models", models), web.post("/detokenize", detokenize)])
    app.router.add_post("/v1/completions", complete)
    async with TestServer(app, host="127.0.0.1") as server:
        config = TeacherConfig(url=str(server.make_url("")))
        async with ServedTeacher(config, SupervisorConfig(), supervisor) as teacher:
            await teacher.check(tokenizer, 400, 16)
            yield teacher


@pytest.mark.parametrize(("rows", "expected"), [(tiny.VOCABULARY, [-math.inf, -4]), (400, [-300, -4])])
async def test_a_padding_id_is_sent_only_to_a_teacher_that_has_it(supervisor, rows, expected):
    episode = Episode(completions=[Completion([1, 2], [300, 4], [-0.5, -0.5], "stop", 0)])
    async with teacher_with(rows, supervisor) as teacher:
        await teacher.grade([episode])
    assert episode.completions[0].arrays["teacher_logprobs"] == expected


async def test_a_teacher_that_gives_logits_is_refused(supervisor):
    episode = Episode(completions=[Completion([1, 2], [3, 4], [-0.5, -0.5], "stop", 0)])
    async with teacher_with(400, supervisor, sign=1) as teacher:
        with pytest.raises(RunError, match="gives logits"):
            await teacher._logprobs(episode.training_samples()[0])


async def test_an_agents_constrained_reply_is_refused(supervisor):
    forced = Completion([1, 2], [3], [0.0], "stop", 0, arrays={"allowed": [token_sets.of_ids([3])]})
    async with teacher_with(400, supervisor) as teacher:
        await supervisor.run("grading", teacher.grade([Episode([forced])]))
    assert "teacher.name" in str(supervisor.failure.error)
