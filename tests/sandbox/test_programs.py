"""What a program in the sandbox can do, and what it can't."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import grpo
from grpo.sandbox import run
from tests.sandbox.escapes import ATTEMPTS
from tests.support.project import ROOT, leave_out, wait_until

NOBODY = 65534
WITHOUT_LANDLOCK = """
import errno, seccompy
calls = seccompy.Filter()
calls.errno("landlock_create_ruleset", errno.ENOSYS)
calls.load()
"""


def as_nobody():
    """Returns the start of a command. Python may be in root's home, so a private mount makes a way to it."""
    needed = [Path(path).resolve() for path in (ROOT, sys.prefix, sys.base_prefix)]
    closed = {parent for path in needed for parent in path.parents if not parent.stat().st_mode & 1}
    behind = [shlex.quote(str(path)) for path in needed if closed.intersection(path.parents)]
    lines = [f"exec {3 + number}<{path}" for number, path in enumerate(behind)]
    lines += [f"mkdir -p {folder} && mount -t tmpfs none {folder}" for folder in map(str, sorted(closed))]
    for number, path in enumerate(behind):
        lines.append(f"mkdir -p {path} && mount --no-canonicalize --bind /proc/self/fd/{3 + number} {path}")
    lines.append(f'exec setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups "$@"')
    return ["unshare", "--mount", "--propagation", "private", "sh", "-ec", "\n".join(lines), "-"]


@pytest.mark.parametrize("user", [0, NOBODY], ids=["root", "an ordinary user"])
def test_no_escape_works_or_leaves_a_trace(user):
    if user == 0 and os.getuid() != 0:
        leave_out("it needs root")
    prefix = as_nobody() if user != 0 and os.getuid() == 0 else []
    command = [*prefix, sys.executable, "-m", "tests.sandbox.escapes"]
    printed = json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, timeout=170, check=True).stdout)
    assert (printed["user"] == 0) == (user == 0)
    attempts = printed["attempts"]
    assert attempts.pop("nothing") == {"free": 0, "score": 1, "command": 0, "trace": False}
    assert attempts.keys() == ATTEMPTS.keys()
    assert [name for name, found in attempts.items() if found["free"] != 0] == []
    assert {name: found for name, found in attempts.items() if found["score"] or not found["command"]} == {}
    assert [name for name, found in attempts.items() if found["trace"]] == []


def test_a_command_gets_its_input_and_its_files():
    files = {"main.py": "import lib.word; print(input(), lib.word.WORD)", "lib/word.py": b"WORD = 'world'"}
    finished = run(["python", "main.py"], stdin="héllo\n", files=files)
    assert (finished.returncode, finished.stdout, finished.stderr, finished.limit) == (0, "héllo world\n", "", None)


def test_a_shell_can_do_ordinary_work_in_its_folder():
    script = """
        set -e
        printf '#!/bin/sh\\necho made' > tool; chmod +x tool; ./tool | tr a-z A-Z
        touch -d 2001-02-03 tool; tar cf all.tar tool; mkdir out; tar xf all.tar -C out; date -r out/tool +%F
        sleep 600 & kill $!
        for i in $(seq 300); do true | true; done
        echo wrong >&2; exit 3
    """
    finished = run(script, seconds=100)
    assert (finished.returncode, finished.stdout, finished.stderr) == (3, "MADE\n2001-02-03\n", "wrong\n")


def test_pythons_packages_threads_and_asyncio_work():
    code = "import asyncio, numpy; print(asyncio.run(asyncio.to_thread(numpy.sum, [1, 2])))"
    assert run(["python", "-c", code], seconds=100).stdout == "3\n"


@pytest.mark.parametrize(
    ("script", "settings", "limit"),
    [
        ("sleep 600", {"seconds": 0.3}, "time"),
        ("while :; do :; done", {"seconds": 0.3}, "time"),
        ("for i in $(seq 400); do sleep 600 & done; wait", {}, "processes"),
        (
            "for i in 1 2 3 4; do python -c 'import time; b = b\"x\" * 2**26; time.sleep(600)' & done; wait",
            {},
            "memory",
        ),
        ("yes", {}, "output"),
        ("seq 11000 | xargs mkdir; sleep 600", {}, "disk"),
    ],
)
def test_each_limit_holds(script, settings, limit):
    memory = {"memory_mb": 200 if limit == "memory" else 4000}
    finished = run(script, **({"seconds": 100} | memory | settings))
    assert finished.limit == limit
    assert finished.returncode != 0


def test_nothing_is_left_of_a_command():
    finished = run("mkdir -p a/b; touch a/b/c; chmod 0 a/b a; pwd; sleep 600 & echo $!")
    folder, pid = finished.stdout.split()
    assert not Path(folder).exists()
    assert not psutil.pid_exists(int(pid))


def test_commands_run_side_by_side_and_apart():
    with ThreadPoolExecutor(4) as pool:
        finished = list(pool.map(lambda n: run(f"echo {n} > mine; cat ../*/mine mine", seconds=60), range(8)))
    assert [one.stdout for one in finished] == [f"{n}\n" for n in range(8)]


def test_killing_the_caller_ends_the_command_and_removes_its_folder(tmp_path):
    code = "import grpo; grpo.sandbox.run('touch begun; sleep 600', seconds=600)"
    with subprocess.Popen([sys.executable, "-c", code], env=os.environ | {"TMPDIR": str(tmp_path)}) as caller:
        try:
            wait_until(lambda: list(tmp_path.glob("*/*/begun")))
            started = psutil.Process(caller.pid).children(recursive=True)
        finally:
            caller.kill()
    wait_until(lambda: not list(tmp_path.iterdir()), 30)
    wait_until(lambda: not any(one.is_running() and one.status() != "zombie" for one in started), 30)


@pytest.mark.parametrize(
    "call",
    [
        "python_tests([program + 'def f(): return 1'], tests=['assert f() == 1'], seconds=60) == [1]",
        "grpo.sandbox.run(['python', '-c', program], seconds=60).returncode == 0",
    ],
)
def test_a_signal_to_the_whole_job_changes_no_verdict(tmp_path, call):
    program = "import os, time\nopen('begun', 'w')\nwhile not os.path.exists('go'): time.sleep(0.01)\n"
    code = f"import grpo; from grpo.rewards import python_tests; program = {program!r}; assert {call}"

    def has_ended_once_let_go():
        for begun in tmp_path.glob("*/*/begun"):
            with contextlib.suppress(FileNotFoundError):
                begun.with_name("go").touch()
        return caller.poll() is not None

    with subprocess.Popen([sys.executable, "-c", code], env=os.environ | {"TMPDIR": str(tmp_path)}) as caller:
        try:
            wait_until(lambda: list(tmp_path.glob("*/*/begun")))
            for process in psutil.Process(caller.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.SIGTERM)
            wait_until(has_ended_once_let_go)
        finally:
            caller.kill()
    assert caller.returncode == 0


def test_waiting_for_a_core_is_not_held_against_a_command():
    on_one_core = f"import os, time\nos.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])\n"
    spins_for_too_long = f"{on_one_core}end = time.time() + 1.5\nwhile time.time() < end: pass"
    with contextlib.ExitStack() as stack:
        for _ in range(3):  # these leave it a quarter of the core
            hog = subprocess.Popen([sys.executable, "-Sc", f"{on_one_core}while True: pass"], start_new_session=True)
            stack.enter_context(hog)
            stack.callback(hog.kill)
        finished = run(["python", "-Sc", spins_for_too_long], seconds=1)
    assert (finished.returncode, finished.limit) == (0, None)


def test_without_landlock_it_refuses_unless_the_user_insists():
    code = f"""{WITHOUT_LANDLOCK}
import grpo
from grpo.rewards import python_tests
row = {{"completions": ["def f(): return 1", "def f(): return 2"], "tests": ["assert f() == 1"] * 2}}
try:
    python_tests(**row)
except grpo.InputError as error:
    print(error)
print(python_tests(**row, run_untrusted_code=True))
"""
    refusal, scores = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=100).splitlines()
    assert "Landlock" in refusal
    assert "run_untrusted_code" in refusal
    assert scores == "[1.0, 0.0]"


@pytest.mark.parametrize(
    "arguments",
    [{"files": {"../out": ""}}, {"files": {f"{tempfile.gettempdir()}/out": ""}}, {"seconds": 0}, {"command": []}],
)
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(grpo.InputError, match=r"grpo\.sandbox\.run"):
        run(**({"command": "true"} | arguments))


def test_a_command_with_a_null_character_fails_in_a_line():
    finished = run("echo \0")
    assert finished.returncode == 127
    [line] = finished.stderr.splitlines()
    assert "null character" in line


def test_a_missing_program_is_named():
    finished = run(["no-such-program"])
    assert finished.returncode == 127
    assert "no-such-program" in finished.stderr
