"""What agents, environments and tools can reach."""

import contextlib
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import landlockpy
import pytest

import grpo
from grpo.envs.kinds import environment_jobs
from grpo.envs.step import Call
from grpo.orchestrator.bounds import bounds_of
from grpo.sandbox import paths as readable
from grpo.storage.paths import RunPaths
from grpo.workers.executor import Executor
from grpo.workers.wire import Outcome, load_a_reply
from tests.sandbox.escapes import OF_FILES_AND_PROCESSES, Targets
from tests.sandbox.test_programs import WITHOUT_LANDLOCK
from tests.support.project import SUPPORT

TOOLS = '''
import os, pickle, subprocess, sys
import grpo

def shell(line: str) -> str:
    """Runs a line."""
    return subprocess.run(line, shell=True, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout

def python(code: str) -> str:
    """Runs code in this very process."""
    exec(code, dict(globals()))
    return "done"
'''


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A user's project, which is the working directory."""
    files = ["notes.txt", "lib/helper.py", "data/train.jsonl", ".env", "lib/api.key", ".git/config", "runs/a/token"]
    for name in [*files, "runs/old/status.json", "runs/old/config.yaml", "../elsewhere/a"]:
        (tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "project" / name).write_text(f"<{name}>")
    (tmp_path / "project" / "tools.py").write_text(TOOLS)
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("MY_API_KEY", "hunter2")
    monkeypatch.setenv("MAX_TOKENS", "5")
    return tmp_path / "project"


@pytest.fixture
def tools(folder, supervisor):
    @contextlib.asynccontextmanager
    async def start(**sandbox):
        config = grpo.Config(
            model={"name": "m"},
            data={"train": str(folder / "data" / "*.jsonl")},
            rewards=[{"use": "exact_match"}],
            environment={"tools": [f"{folder}/tools.py:{name}" for name in ("shell", "python")], "workers": 1},
            sandbox=sandbox,
            run={"dir": "runs/a"},
        )
        paths = RunPaths(folder / "runs" / "a")
        paths.logs.mkdir(exist_ok=True)
        [job] = environment_jobs(config.by_task["train"], [])
        async with Executor([job], bounds_of(config), supervisor, paths) as executor:
            await executor.ready()

            async def call(name, argument):
                key = "line" if name == "shell" else "code"
                outcome = await executor[job.key].call([Call(name, {key: argument})], 0)
                return outcome.value.messages[0]["content"]

            yield call

    return start


async def test_a_tool_reads_the_project_but_not_its_data_runs_or_credentials(tools):
    async with tools() as call:
        everything = await call(
            "shell", "find . -type f ! -name '*.pyc' ! -name tools.py | xargs cat ../elsewhere/a 2>&-"
        )
        assert sorted(everything.replace("><", "> <").split()) == ["<lib/helper.py>", "<notes.txt>"]
        assert await call("shell", "echo $MY_API_KEY $MAX_TOKENS") == "5\n"
        assert "denied" in await call("shell", "echo x >> tools.py")


async def test_a_tool_works_in_its_own_folder_which_goes_with_the_run(tools):
    async with tools() as call:
        script = "cd $TMPDIR && git init -q . 2>&-; echo 'echo ran' > t && chmod +x t && touch t && ./t && pwd"
        ran, own_folder = (await call("shell", script)).split()
        assert ran == "ran"
        assert "not permitted" in await call("shell", "kill $PPID")
    assert not Path(own_folder).exists()


async def test_no_escape_works_for_a_tool_but_the_network_does(tools, tmp_path):
    attempts = dict(OF_FILES_AND_PROCESSES)
    if landlockpy.abi_version() < 9:  # as the manual says
        del attempts["reach a socket file"]
    with contextlib.ExitStack() as stack:
        targets = Targets(stack, None)
        before = targets.state()
        async with tools() as call:
            answers = {name: await call("python", targets.program(attempt)) for name, attempt in attempts.items()}
            assert [name for name, answer in answers.items() if not answer.startswith("Error")] == []
            assert targets.state() == before
            assert await call("python", targets.program("socket.create_connection(('127.0.0.1', TCP))")) == "done"


async def test_the_settings_open_more_and_a_denial_names_them(tools, folder):
    async with tools() as call:
        await call("python", "open('.env')")
        await call("python", "os.environ['MY_API_KEY']")
    log = (folder / "runs/a/logs/environment-0.log").read_text()
    assert "sandbox.read" in log
    assert "sandbox.env" in log
    more = {"env": ["MY_API_KEY"], "read": [str(folder / ".env")], "write": [str(folder.with_name("elsewhere"))]}
    async with tools(**more) as call:
        line = "echo $MY_API_KEY > ../elsewhere/b; cat .env ../elsewhere/b; cat data/train.jsonl 2>&-"
        assert await call("shell", line) == "<.env>hunter2\n"
    async with tools(enabled=False) as call:
        assert await call("shell", "cat data/train.jsonl") == "<data/train.jsonl>"


async def test_git_works_although_the_users_config_is_hidden(tools, tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    (tmp_path / "home" / ".gitconfig").write_text("[user]\nname = Me\n")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("GIT_CONFIG_GLOBAL", raising=False)
    async with tools() as call:
        assert (await call("shell", "cd $TMPDIR && git init -q . && touch a && git status -s")).endswith("?? a\n")


async def test_denials_in_other_words_name_the_setting_too(tools, folder):
    elsewhere = folder.with_name("elsewhere")
    (elsewhere / "shared.py").touch()
    cures = {
        f"sys.path.append({str(elsewhere)!r}); import shared": f"hides {elsewhere}",
        "import multiprocessing; multiprocessing.Lock()": "needs /dev/shm",
        "import sqlite3; sqlite3.connect('new.db').execute('create table a (b)')": "`sandbox.read` or `sandbox.write`",
    }
    async with tools() as call:
        for code in cures:
            await call("python", code)
    log = (folder / "runs/a/logs/environment-0.log").read_text()
    assert [cure for cure in cures.values() if cure not in log] == []


async def test_a_confined_tool_can_use_the_strict_sandbox(tools):
    async with tools() as call:
        code = "assert grpo.sandbox.run(f'cat {os.getcwd()}/notes.txt || echo no', seconds=60).stdout == 'no\\n'"
        assert await call("python", code) == "done"


def test_a_worker_cannot_have_the_run_unpickle_a_call():
    assert load_a_reply(pickle.dumps(Outcome("returned", [{1}]))) == Outcome("returned", [{1}])
    for dangerous in (os.system, subprocess.Popen, grpo.sandbox.run, Executor):
        with pytest.raises(grpo.RunError, match="no plain value"):
            load_a_reply(pickle.dumps(dangerous))


def test_a_data_file_inside_a_package_is_hidden_from_programs():
    hidden = Path(json.__file__).with_name("tool.py")
    assert readable.among_software([hidden, SUPPORT]) == [hidden.resolve()]
    settings = {"GRPO_SANDBOX_SETTINGS": json.dumps({"hidden": [str(hidden)]})}
    code = f"import grpo; print(*(grpo.sandbox.run(['cat', f]).returncode for f in {[json.__file__, str(hidden)]}))"
    assert subprocess.check_output([sys.executable, "-c", code], env=os.environ | settings, timeout=100) == b"0 1\n"


AGENT = """
import os, pathlib, runpy
ask = runpy.run_path({histories!r})["run"]

def can(action):
    try:
        action()
    except OSError:
        return 0
    return 1

def run(base_url, api_key, workdir, prompt):
    was_empty = not os.listdir(workdir)
    pathlib.Path(workdir, "mine").write_text("x")
    ask(base_url=base_url, api_key=api_key, prompt=prompt, answer=0)
    return {{
        "was_empty": float(was_empty),
        "sees_others": can(lambda: os.listdir(workdir + "/../..")),
        "data": can(lambda: open("train.jsonl")),
        "token": can(lambda: open("runs/tiny/token")),
        "rewrites": can(lambda: open(__file__, "a")),
    }}
"""


def test_each_of_an_agents_episodes_has_an_empty_folder_and_no_more(terse):
    histories = SUPPORT / "agents" / "histories.py"
    (terse.folder / "mine.py").write_text(AGENT.format(histories=str(histories)))
    settings = {"agent": {"use": "mine.py:run", "workers": 3}, "sandbox.read": [str(histories)]}
    terse.start(settings | {"learner.steps": 1, "rollout.drop_flat_groups": False})
    terse.expect(0, "confined")
    expected = {"was_empty": 1, "sees_others": 0, "data": 0, "token": 0, "rewrites": 0}
    assert [episode["rewards"] for episode in terse.episodes] == [expected] * 8


def test_without_landlock_an_environment_is_refused_with_the_cure(terse):
    (terse.folder / "tools.py").write_text(TOOLS)
    config = terse.configure({"environment": {"tools": ["tools.py:shell"]}, "rewards": ["exact_match"]})
    terse.launch(
        [sys.executable, "-c", f"{WITHOUT_LANDLOCK}\nimport grpo.main; grpo.main.run_and_exit()", "--config", config]
    )
    terse.expect(2, "Landlock", "sandbox.enabled")
