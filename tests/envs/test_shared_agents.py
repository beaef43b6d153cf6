"""Episodes of an `async def` agent, which share processes."""

import asyncio
import shutil
import ssl
import subprocess
import sys
from pathlib import Path

import certifi
import pytest

from grpo.types import Completion
from tests.envs.test_agents import agent  # noqa: F401
from tests.support import tiny
from tests.support.project import SUPPORT


class Meeting:
    """A generator that answers nobody until so many calls have come."""

    def __init__(self, party):
        self.party, self.met = party, asyncio.Event()

    async def generate(self, request):
        self.party -= 1
        if self.party <= 0:
            self.met.set()
        await self.met.wait()
        return [Completion(request.prompt_ids, [70, tiny.END_OF_TURN], [-1.0, -1.0], "stop", 0)]


@pytest.fixture
def together(agent, tmp_path):  # noqa: F811
    """Plays a group whose episodes are all open at once."""
    shutil.copy(SUPPORT / "agents" / "plain_async.py", tmp_path)

    async def play_together(code, size=4, **settings):
        play = await agent(f"import asyncio\nfrom time import sleep\nfrom plain_async import ask\n{code}", **settings)
        play.sampler = Meeting(size)
        return (await play(size)).episodes

    return play_together


async def test_hundreds_are_open_at_once_in_a_few_processes_each_with_its_own_folder(together):
    code = """
started = 0
cache = None

async def run(base_url, api_key, workdir):
    global started, cache
    started += 1
    cache = cache or object()
    pathlib.Path(workdir, api_key).touch()
    await ask(base_url, api_key, workdir)
    await asyncio.to_thread(time.sleep, 0.01)
    return {"pid": os.getpid(), "files": len(os.listdir(workdir))}
"""
    episodes = await together(code, size=300)
    assert len({episode.rewards["pid"] for episode in episodes}) <= 8
    assert {(episode.rewards["files"], len(episode.completions)) for episode in episodes} == {(1, 1)}
    assert not any(Path(episode.transcript[0]["messages"][0]["content"]).exists() for episode in episodes)


@pytest.mark.parametrize(
    ("before", "after", "said"),
    [
        ("os.chdir(workdir)", "assert os.path.samefile('.', workdir)", "working directory"),
        ("os.environ['MINE'] = workdir", "assert os.environ['MINE'] == workdir", "variable MINE"),
        ("os.key = api_key", "await ask(base_url, os.key)", "its key in a global"),
        ("global mine; mine = workdir", "assert mine == workdir", "the global `mine`"),
        ("asker(base_url, api_key)(user('Q')); return 1", "", "blocking client"),
        ("sleep(0.01)", "", "time.sleep"),
        ("subprocess.run(['true'])", "", "starts a program"),
    ],
)
async def test_an_agent_that_needs_a_process_of_its_own_gets_one(together, caplog, before, after, said):
    code = f"""
async def run(base_url, api_key, workdir):
    {before}
    await ask(base_url, api_key)
    {after}
    return 1
"""
    episodes = await together(code)
    calls = 1 + after.count("ask(")
    assert [(e.rewards, e.error, len(e.completions)) for e in episodes] == [({"agent": 1}, "", calls)] * 4
    assert caplog.text.count(said) == 1


STUBBORN = "while True:\n            try: await asyncio.sleep(600)\n            except BaseException: pass"


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("sys.exit(3)", "SystemExit"),
        ("os.kill(os.getpid(), 9)", "killed by SIGKILL"),
        (STUBBORN, "timed out"),
        ("__import__('threading').Event().wait()", "timed out"),
    ],
    ids=["exits", "dies", "won't be cancelled", "blocks the loop"],
)
async def test_only_the_episode_that_fails_is_penalised(agent, tmp_path, fault, said):  # noqa: F811
    """The others are in the middle of their episodes then. It fails on an answer, so also when it is played again."""
    code = f"""
import asyncio
from plain_async import ask

async def run(base_url, api_key, answer):
    await ask(base_url, api_key, "Q" * (1 + answer))
    if answer:
        (HERE / "failing").touch()
        {fault}
    return 1
"""
    shutil.copy(SUPPORT / "agents" / "plain_async.py", tmp_path)
    play = await agent(code, timeout=3 if said == "timed out" else 60)
    play.sampler = waiting = Meeting(10**6)
    innocents = asyncio.ensure_future(play(size=3, row=0))
    while waiting.party > 10**6 - 3:
        await asyncio.sleep(0.01)
    play.sampler = Meeting(1)
    culprit = asyncio.ensure_future(play(size=1, row=1))
    while not (tmp_path / "failing").exists():
        await asyncio.sleep(0.01)
    waiting.met.set()
    assert [(e.rewards, e.error) for e in (await innocents).episodes] == [({"agent": 1}, "")] * 3
    (failed,) = (await culprit).episodes
    assert failed.is_penalized
    assert said in failed.error


def test_certificates_that_are_loaded_late_are_the_same():
    code = f"""
import ssl
from grpo.envs.agents import certificates
stats = ssl.SSLContext.cert_store_stats
certificates.load_only_when_needed()
context = ssl.create_default_context(cafile={certifi.where()!r})
before = stats(context)["x509_ca"]
context.wrap_bio(ssl.MemoryBIO(), ssl.MemoryBIO(), server_hostname="localhost")
print(before, stats(context)["x509_ca"], context.verify_mode.name)
"""
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    expected = ssl.create_default_context(cafile=certifi.where()).cert_store_stats()["x509_ca"]
    assert printed.split() == ["0", str(expected), "CERT_REQUIRED"]
