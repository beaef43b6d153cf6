"""Agents in their real processes: the gradient of their histories, and their faults."""

import asyncio
import re
import shutil
import textwrap
import time

import psutil
import pytest
import torch

from grpo import InputError, RunError
from grpo.generator.protocol import Request
from grpo.types import Completion, Group, Prompt, PromptRef
from tests.learner.test_gradient import TEMPERATURE, assert_same_gradient, make_learner, sample
from tests.support import naive, tiny
from tests.support.parts import environments_of, executor_of, task_settings
from tests.support.project import SUPPORT
from tests.support.world import STOPS

HEAD = """
import os, pathlib, subprocess, sys, time
from histories import asker, user
HERE = pathlib.Path(__file__).parent

def is_first():
    try:
        (HERE / "first").mkdir()
        return True
    except FileExistsError:
        return False
"""


class Sampler:
    """A generator of random tokens, which as text would mostly be encoded otherwise. It notes each call."""

    def __init__(self):
        self.model, self.calls = tiny.model(), {}

    @torch.no_grad()
    async def generate(self, request):
        chance = torch.Generator().manual_seed(request.seed)
        tokens = [*torch.randint(4, 260, [1 + request.seed % 6], generator=chance).tolist(), tiny.END_OF_TURN]
        exact = naive.logprobs(self.model, request.prompt_ids, tokens, TEMPERATURE)
        logprobs = (exact + 0.3 * torch.randn(len(tokens), generator=chance)).tolist()
        self.calls[tuple(logprobs)] = request.prompt_ids, tokens, logprobs
        return [Completion(request.prompt_ids, tokens, logprobs, "stop", 0)]


@pytest.fixture
def agent(supervisor, stack, tmp_path, paths):
    shutil.copy(SUPPORT / "agents" / "histories.py", tmp_path)

    async def start(code="from histories import run", rewards=(), **settings):
        (file := tmp_path / "mine.py").write_text(HEAD + textwrap.dedent(code))
        settings |= {} if "command" in settings else {"use": f"{file}:run"}
        task = task_settings(agent=settings, rewards=[{"use": "exact_match", "name": name} for name in rewards])
        executor = await executor_of(task, ["answer"], supervisor, stack, paths)
        environment = (await environments_of(task, tiny.tokenizer(), STOPS, executor, supervisor, stack, 512)).of(task)

        async def play(size=3, row=0):
            group = Group(0, PromptRef(0, row), Prompt("Q", [], {"answer": row}, as_in_the_row="Q"), 0)
            await environment.play(group, Request([], size, 20, TEMPERATURE, STOPS, row), play.sampler)
            return group

        play.sampler, play.environment = Sampler(), environment
        return play

    return start


async def test_each_kind_of_history_has_the_gradient_of_its_calls_alone(agent, tiny_model):
    play = await agent()
    for row, samples in enumerate([1, 3, 3]):
        play.sampler.calls.clear()
        group, alone = await play(row=row), []
        for episode, advantage in zip(group.episodes, [1.0, -0.7, 0.2], strict=True):
            episode.advantage = advantage
            assert len(episode.training_samples()) == samples
            alone += [sample(*play.sampler.calls.pop(tuple(c.logprobs)), advantage) for c in episode.completions]
        assert not play.sampler.calls
        learner, model = make_learner(tiny_model, context=512), naive.load(tiny_model)
        learner.backward([group.training_samples()])
        naive.dapo_loss(model, [alone], TEMPERATURE).backward()
        assert_same_gradient(learner, model)


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("time.sleep(600)", "timed out after 2 s"),
        ("1 / 0", "ZeroDivisionError"),
        ("sys.exit(0)", "SystemExit"),
        ("os.kill(os.getpid(), 11)", "killed by SIGSEGV"),
        ("os.fork() and os._exit(3); time.sleep(600)", "exited with code 3"),
        ("while True:\n            try: ask([])\n            except OSError: pass", "went on calling"),
    ],
)
async def test_an_agents_fault_costs_only_its_episode(agent, tmp_path, caplog, fault, said):
    code = f"""
def run(base_url, api_key):
    (ask := asker(base_url, api_key))(user("Q"))
    (HERE / f"child-{{subprocess.Popen(['sleep', '600'], start_new_session=True).pid}}").touch()
    if is_first():
        {fault}
    return 1
"""
    play = await agent(code, timeout=2 if "timed" in said else 60, max_calls=3)
    with caplog.at_level("DEBUG", "grpo"):
        groups = [await play(), await play()]
    assert said in caplog.text
    episodes = [episode for group in groups for episode in group.episodes]
    (failed,) = (episode for episode in episodes if episode.rewards != {"agent": 1})
    assert (failed.is_penalized, failed.fate) == (True, None)
    assert said in failed.error
    assert play.environment.pop_metrics().items() >= {"agent_failures": 1, "agent_timeouts": "timed" in said}.items()
    assert [psutil.pid_exists(int(file.name[6:])) for file in tmp_path.glob("child-*")] == [False] * 6


async def test_a_call_with_an_earlier_episodes_key_is_refused(agent):
    code = """
keys = []

def run(base_url, api_key):
    asker(base_url, api_key)(user("Q"))
    keys.append(api_key)
    try:
        asker(base_url, keys[0])(user("Late"))
    except OSError as error:
        return error.code
"""
    first, second = (await (await agent(code, workers=1))(size=2)).episodes
    assert [(len(e.completions), e.rewards) for e in (first, second)] == [(2, {}), (1, {"agent": 401})]


@pytest.mark.parametrize("caught", ["KeyError", "OSError"])
async def test_an_agent_that_gives_up_or_loops_at_a_limit_is_truncated_and_has_not_failed(agent, caught):
    code = f"""
def run(base_url, api_key):
    while True:
        try: asker(base_url, api_key)(user("Q"))
        except {caught}: pass
"""
    for episode in (await (await agent(code, max_calls=2))()).episodes:
        assert (episode.fate, episode.cut_by, episode.is_penalized) == (None, "agent.max_calls", True)


async def test_a_command_gets_the_row_and_may_leave_a_child_that_holds_its_output(agent, tmp_path):
    code = """
import json
row = json.load(sys.stdin)
asker(os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"])(user(row["prompt"]))
subprocess.Popen(["sleep", "600"])
print("x" * 200_000)
print(json.dumps({"row": row["answer"], "keys": len(row), "none": None}))
"""
    play = await agent(code, command=["python", str(tmp_path / "mine.py")])
    assert [e.rewards for e in (await play(size=2, row=5)).episodes] == [{"row": 5, "keys": 4, "none": None}] * 2


async def test_a_crash_before_any_answer_or_with_drop_is_dropped_and_says_why(agent):
    code = """
def run(base_url, api_key, answer):
    if answer:
        asker(base_url, api_key)(user("Q"))
    raise KeyError("as told")
"""
    for settings, row in [({}, 0), ({"on_error": "drop"}, 1)]:
        (episode,) = (await (await agent(code, **settings))(size=1, row=row)).episodes
        assert (episode.fate, episode.is_penalized, len(episode.completions)) == ("failed", False, row)
        assert episode.error.endswith("KeyError: 'as told'")


async def test_an_agents_own_time_is_told_from_the_models(agent):
    play = await agent("def run(base_url, api_key): asker(base_url, api_key)(user('Q')); time.sleep(0.2)")
    generate = play.sampler.generate

    async def slowly(request):
        await asyncio.sleep(0.3)
        return await generate(request)

    play.sampler.generate = slowly
    began = time.monotonic()
    group = await play(size=1)
    assert 0.19 < group.agent_seconds < time.monotonic() - began - 0.29


@pytest.mark.parametrize(("result", "said"), [("'good'", "returned 'good' as a score"), ("{'mine': 1}", "Rename one")])
async def test_a_result_that_is_no_reward_ends_the_run(agent, result, said):
    play = await agent(f"def run(base_url, api_key): asker(base_url, api_key)(user('Q')); return {result}", ["mine"])
    with pytest.raises(RunError, match=said):
        await play()


async def test_openais_agents_upload_no_traces(agent, monkeypatch):
    monkeypatch.delenv("OPENAI_AGENTS_DISABLE_TRACING", raising=False)
    code = """
    import agents
    def run(base_url, api_key):
        asker(base_url, api_key)(user("a"))
        return float(agents.trace("never started").export() is None)
    """
    play = await agent(code)
    assert {episode.rewards["agent"] for episode in (await play()).episodes} == {1}


async def test_the_warning_of_a_failure_names_its_exception(agent, caplog):
    code = """
    import pydantic
    def run(base_url, api_key):
        asker(base_url, api_key)(user("a"))
        pydantic.TypeAdapter(int).validate_json("{")
    """
    play = await agent(code)
    await play()
    assert re.search(r"raised \(\S*ValidationError: 1 validation error", caplog.text)


async def test_an_agent_that_never_reaches_the_model_is_told_so(agent):
    play = await agent("def run(base_url, api_key): return 1")
    with pytest.raises(RunError, match="Give its client the `base_url`"):  # noqa: PT012
        for _ in range(4):
            await play()


async def test_an_agent_that_hangs_up_before_its_answer_is_told_so(agent, monkeypatch):
    """A slow answer's headers come first, and urlopen returns with them."""
    monkeypatch.setattr("grpo.envs.agents.exchange._KEEP_ALIVE_SECONDS", 0.02)
    code = """
    import urllib.request
    def run(base_url, api_key):
        headers = {"Authorization": f"Bearer {api_key}"}
        urllib.request.urlopen(urllib.request.Request(f"{base_url}/responses", b'{"input": "Go."}', headers))
        return 1
    """
    play = await agent(code)
    play.sampler.generate = lambda request: asyncio.Event().wait()
    with pytest.raises(RunError, match="It hung up"):  # noqa: PT012
        for _ in range(4):
            await play()


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"code": "def run(prompt): pass"}, "must take `base_url` and `api_key`"),
        ({"code": "raise KeyError('OPENAI_API_KEY')"}, "inside the function.*agent.command"),
        ({"code": "def run(base_url, api_key, question): pass"}, "it needs `question`"),
        ({"command": ["no-such-program"]}, "there is no program no-such-program"),
    ],
)
async def test_an_agent_that_cannot_run_is_refused_at_the_start(agent, settings, said):
    with pytest.raises(InputError, match=said):
        await agent(**settings)
