"""Agents that are commands: what they get, and that a script in a fork acts as it does in a new interpreter."""

import pytest

from tests.envs.test_agents import agent  # noqa: F401

SCRIPT = """
import atexit, json, os, random, sys, threading
import library
from histories import asker, user
import own

row = json.load(sys.stdin)
asker(os.environ["ANTHROPIC_BASE_URL"] + "/v1", os.environ["ANTHROPIC_API_KEY"])(user(row["prompt"]))
assert (__name__, sys.argv[1:], own.KEY) == ("__main__", ["--fast"], os.environ["OPENAI_API_KEY"])
if row["answer"]:
    sys.exit("as told")
rewards = {"imported_here": library.PID == os.getpid(), "chance": random.random()}
threading.Timer(0.05, lambda: rewards.update(thread=1)).start()
atexit.register(lambda: print(json.dumps(rewards)))
"""


@pytest.mark.parametrize(
    ("library", "is_forked"),
    [
        ("", True),
        ("KEY = os.environ.get('OPENAI_API_KEY')", False),
        ("import threading, time; threading.Thread(target=time.sleep, args=[600], daemon=True).start()", False),
    ],
)
async def test_a_scripts_libraries_are_imported_once_if_that_is_safe(agent, tmp_path, monkeypatch, library, is_forked):  # noqa: F811
    (installed := tmp_path / "site-packages").mkdir()
    (installed / "library.py").write_text(f"import os\nPID = os.getpid()\n{library}")
    monkeypatch.syspath_prepend(installed)
    monkeypatch.setenv("PYTHONPATH", str(installed), prepend=":")
    (tmp_path / "own.py").write_text("import os\nKEY = os.environ['OPENAI_API_KEY']")
    (tmp_path / "script.py").write_text(SCRIPT)
    play = await agent(command=["python", str(tmp_path / "script.py"), "--fast"], workers=1)
    first, second = (await play(size=2)).episodes
    for episode in (first, second):
        assert (episode.rewards["imported_here"], episode.rewards["thread"]) == (not is_forked, 1), episode.error
    assert first.rewards["chance"] != second.rewards["chance"]
    (failed,) = (await play(size=1, row=1)).episodes
    assert failed.is_penalized
    assert failed.error.endswith("exited with code 1. Its standard error ended with:\nas told")
