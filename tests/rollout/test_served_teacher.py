import asyncio

from aiohttp import web
from aiohttp.test_utils import TestServer

from grpo.config import SupervisorConfig, TeacherConfig
from grpo.rollout.served_teacher import ServedTeacher
from grpo.types import Completion, Episode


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
