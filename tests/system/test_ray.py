"""The users' code on a real Ray cluster of two hosts, of which the second does not have the project's files."""

import contextlib
import json
import secrets
import socket
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import tqdm

import grpo
from grpo.config.objects import store_objects
from tests.support import hosts
from tests.support.project import ROOT, command_line, wait_until

pytestmark = [pytest.mark.xdist_group("ray"), pytest.mark.timeout(400)]

HEAD = "10.77.0.1:6379"
TOKEN = secrets.token_hex(32)
OF_THE_RUN = {"RAY_AUTH_TOKEN": TOKEN, "SEARCH_KEY": "listed-secret", "OTHER_KEY": "unlisted-secret", "LEVEL": "3"}
ONLY_TOOLS = {"rewards": [], "teacher.name": "none"}  # a config needs rewards, or else a teacher
TOOLS = '''
import os, socket, subprocess, time
from pathlib import Path
from beside import WORD

def python(code: str) -> str:
    """Evaluates the code."""
    try:
        return f"{socket.gethostname()}: {eval(code)}"
    except OSError as error:
        return f"{socket.gethostname()}: {type(error).__name__}"
'''
PLAYERS = """
import json, socket, time, urllib.request

def hold(who, answer):
    if answer >= 3 and socket.gethostname() == "two":
        print(who, "is held")
        time.sleep(600)

def agent(base_url, api_key, prompt, answer):
    body = {"model": "m", "messages": [{"role": "user", "content": str(prompt)}]}
    headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
    request = urllib.request.Request(f"{base_url}/chat/completions", json.dumps(body).encode(), headers)
    urllib.request.urlopen(request).read()
    hold("agent", answer)
    return {"on_two": float(socket.gethostname() == "two")}

class Game:
    def reset(self, answer):
        hold("game", answer)

    def step(self, text):
        return None, 0.0, True

def tokens(completion_ids):
    return [sum(ids) / 1e3 for ids in completion_ids]
"""


@pytest.fixture(scope="module")
def cluster():
    """Each host offers one CPU. The first has its token in a variable, and the second in a file."""
    with hosts.network("one", "two") as network:
        one, two = network.hosts
        token_file = two.temporary / "token"
        token_file.write_text(TOKEN)
        for host, part, token in [
            (one, "head", {"RAY_AUTH_TOKEN": TOKEN}),
            (two, "join", {"RAY_AUTH_TOKEN_PATH": str(token_file)}),
        ]:
            variables = token | {
                "GRPO_PYTHON": sys.executable,
                "RAY_TMPDIR": str(host.temporary),
                "NODE_KEY": "its own",
            }
            options = [f"--node-ip-address={host.address}", "--num-cpus=1"]
            host.start(ROOT / "launch/ray.sh", part, HEAD, *options, env=variables)
        # Ray writes this file last.
        wait_until(lambda: all(list(host.temporary.glob("ray-*/ray_current_cluster")) for host in (one, two)), 200)
        yield network


@pytest.fixture
def on_ray(cluster, project):
    (project.folder / "tools.py").write_text(TOOLS)
    (project.folder / "beside.py").write_text("WORD = 'imported'")
    project.settings |= {"workers.ray": HEAD, "rewards": []}
    with cluster.hosts[1].hiding(project.folder):
        yield project
    cluster.delay = 0
    cluster.hosts[1].is_cut = False


class Caller:
    """Has an executor on the first host."""

    def __init__(self, cluster, project, settings=None, env=None):
        config = project.configure(
            {"environment.tools": ["tools.py:python"], "rewards": ["exact_match"]} | (settings or {})
        )
        variables = OF_THE_RUN | (env or {})
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        command = [sys.executable, "-P", ROOT / "tests/support/caller.py", config]
        self.process = cluster.hosts[0].start(*command, cwd=project.folder, env=variables, **pipes)

    def call(self, request, key="environment"):
        with contextlib.suppress(BrokenPipeError):  # then it has said why
            self.process.stdin.write(json.dumps([key, request]) + "\n")
        return json.loads(self.process.stdout.readline())

    def on_each_host(self, code):
        """The two workers take turns."""
        return dict(self.call(code)[1].split(": ", 1) for _ in range(2))

    def failure(self):
        kind, message = json.loads(self.process.stdout.readline())
        assert kind == "ended"
        self.close()
        return message

    def close(self):
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.close()
        self.process.wait(60)


def processes_with(word, host):
    return [process for process in host.processes() if any(word in part for part in command_line(process))]


def left_on(host):
    """Returns all but Ray's own."""
    processes = [process for word in ("grpo.", "keeper.py") for process in processes_with(word, host)]
    # A sleeper's 600 is a whole word. The random id in a Ray process's arguments may have those digits too.
    processes += [process for process in host.processes() if "600" in command_line(process)]
    not_rays = [words for words in map(command_line, processes) if not any("ray-" in word for word in words)]
    return not_rays + list(host.temporary.glob("grpo-*"))


def logs_of(project, role):
    return "".join(file.read_text() for file in project.run_dir.glob(f"logs/{role}*.log"))


def test_code_on_a_node_has_its_files_sandbox_time_out_and_log_and_ends_with_a_killed_run(cluster, on_ray):
    one, two = cluster.hosts
    cluster.delay = 0.005
    (on_ray.folder / "words.txt").write_text("beside the code")
    (on_ray.folder / ".env").write_text("KEY=value")
    bonus = 10
    objects = {"rewards": [lambda completions: [bonus + (socket.gethostname() == "two")]]}
    store_objects(objects, on_ray.run_dir / "inputs")
    settings = {"sandbox.env": ["SEARCH_KEY"], "workers.env": ["LEVEL"], "environment.timeout": 3}
    caller = Caller(cluster, on_ray, objects | settings)

    def both(result):
        return {"one": result, "two": result}

    assert caller.on_each_host("WORD, Path('words.txt').read_text()") == both("('imported', 'beside the code')")
    scores = [caller.call({"completions": ["a"]}, "rewards.lambda_1") for _ in range(2)]
    assert sorted(scores) == [["returned", [10]], ["returned", [11]]]
    folders = caller.on_each_host("os.getcwd()")
    assert folders["one"] == str(on_ray.folder)
    assert Path(folders["two"]).is_relative_to(two.temporary)

    for private in ("train.jsonl", ".env"):
        assert caller.on_each_host(f"open({private!r})") == {"one": "PermissionError", "two": "FileNotFoundError"}
    assert caller.on_each_host("open('new.txt', 'w')") == both("PermissionError")
    wanted = ("RAY_", "LEVEL", "SEARCH_KEY", "OTHER_KEY", "NODE_KEY")
    names = f"[name for name in sorted(os.environ) if name.startswith({wanted})]"
    assert caller.on_each_host(names) == both("['LEVEL', 'SEARCH_KEY']")
    [rays_log] = two.temporary.glob("ray-*/session_latest/logs/raylet.out")
    for of_ray in (two.temporary / "token", rays_log):
        assert caller.on_each_host(f"open({str(of_ray)!r})") == both("PermissionError")

    caller.on_each_host("print(socket.gethostname(), 'has', os.environ['SEARCH_KEY'])")
    for name in ("one", "two"):
        wait_until(lambda name=name: f"{name} has [$SEARCH_KEY]" in logs_of(on_ray, "environment"))
    kind, detail = caller.call("time.sleep(600)")
    assert kind == "timed out"
    assert "tools.py" in detail  # from its stack

    caller.on_each_host("subprocess.Popen(['sleep', '600'], start_new_session=True)")
    assert processes_with("600", two)
    [run] = processes_with("caller.py", one)
    run.kill()
    wait_until(lambda: not left_on(one) and not left_on(two), 60)
    caller.close()


def test_a_node_that_lacks_grpo_is_named_at_the_start(cluster, on_ray):
    with cluster.hosts[1].hiding(ROOT / "grpo/workers/cluster"):
        message = Caller(cluster, on_ray).failure()
    assert "two (10.77.0.2)" in message
    assert "install grpo[ray]" in message


def test_a_node_that_lacks_a_package_is_named_at_the_start(cluster, on_ray):
    (on_ray.folder / "beside.py").write_text("from tqdm import tqdm as WORD")
    with cluster.hosts[1].hiding(Path(tqdm.__file__).parent):
        message = Caller(cluster, on_ray, ONLY_TOOLS).failure()
    assert "two (10.77.0.2)" in message
    assert "tqdm" in message


def test_the_cluster_refuses_another_token(cluster, on_ray):
    assert "RAY_AUTH_TOKEN" in Caller(cluster, on_ray, env={"RAY_AUTH_TOKEN": "f" * 64}).failure()


def test_calls_outlast_a_silent_node_which_is_of_use_again_and_with_no_node_the_run_ends(cluster, on_ray):
    one, two = cluster.hosts
    settings = {"workers.node_timeout": 6, "environment.timeout": 3, "workers.wait_for_a_node": 2}
    caller = Caller(cluster, on_ray, settings | ONLY_TOOLS)
    assert caller.on_each_host("1").keys() == {"one", "two"}
    two.is_cut = True
    assert [caller.call("1") for _ in range(2)] == [["returned", "one: 1"]] * 2
    two.is_cut = False
    wait_until(lambda: caller.call("time.sleep(0.2)") == ["returned", "two: None"])

    for host in (one, two):
        for process in processes_with("grpo.workers.cluster.host", host):
            process.kill()
    message = caller.failure()
    assert "workers.wait_for_a_node" in message
    assert "is lost" in message
    wait_until(lambda: not left_on(one) and not left_on(two), 60)


def test_a_run_trains_through_the_loss_of_a_host_and_leaves_nothing_on_either(cluster, on_ray):
    one, two = cluster.hosts
    (on_ray.folder / "players.py").write_text(PLAYERS)
    data = {"data": {"train": on_ray.settings.pop("data.train")}}
    game = {"use": "players.py:Game", "workers": 2, "timeout": 600, "max_failure_share": 0.0}
    agent = {"use": "players.py:agent", "max_failure_share": 0.0}
    settings = {
        "tasks": {"agent": data | {"agent": agent}, "game": data | {"environment": game}},
        "rewards": [{"use": "players.py:tokens", "max_failure_share": 0.0}],
        "data.shuffle": False,
        "rollout.drop_flat_groups": False,
        "learner.steps": 8,
        "workers.ray": "auto",
        "workers.node_timeout": 6,
    }
    on_ray.start(settings, prefix=one.prefix(on_ray.folder), env=OF_THE_RUN)
    on_ray.wait_for(lambda: "is held" in logs_of(on_ray, "agent") and "is held" in logs_of(on_ray, "environment"), 300)
    two.is_cut = True
    # The command waits only a few seconds for its nodes, and a slow one cleans up by itself.
    on_ray.expect(0, "two (10.77.0.2) is lost", seconds=200, hard_exit=True)

    episodes = on_ray.episodes
    fates = Counter((episode["task"], episode["prompt_id"], episode["fate"]) for episode in episodes)
    assert fates == {(task, row, "trained"): 4 for task in ("agent", "game") for row in range(8)}
    assert [episode for episode in episodes if episode.get("error")] == []
    assert {episode["rewards"]["on_two"] for episode in episodes if episode["task"] == "agent"} == {0, 1}
    assert logs_of(on_ray, "environment").count("On the node one") == 2  # the second took the lost one's place
    wait_until(lambda: not left_on(one) and not left_on(two), 60)  # the second is still cut off


def test_a_run_on_one_machine_imports_no_ray(project):
    (project.folder / "r.py").write_text("import sys\ndef f(completions): return [1 / ('ray' not in sys.modules)] * 4")
    project.train({"rewards": [{"use": "r.py:f", "workers": 1}], "learner.steps": 1, "rollout.drop_flat_groups": False})
    assert {episode["reward"] for episode in project.episodes} == {1}
    assert "ray" not in sys.modules


def test_without_ray_the_setting_is_refused(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)  # which is how Python marks a module as missing
    with pytest.raises(grpo.InputError, match=r"workers\.ray.*`ray` extra"):
        project.train({"workers.ray": "auto"})


@pytest.mark.parametrize("address", ["local", "ray://head:10001", "head"])
def test_an_address_that_would_not_join_a_cluster_is_refused(project, address):
    with pytest.raises(grpo.InputError, match=r"workers\.ray.*HOST:PORT"):
        project.config({"workers.ray": address})
