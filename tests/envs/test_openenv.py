"""Episodes against OpenEnv's real server."""

import socket
import subprocess

import psutil
import pytest

from grpo import InputError
from grpo.envs.libraries.openenv_text import Actions
from grpo.rollout.scorer import Scorer
from grpo.types import Fate
from tests.support import tiny
from tests.support.libraries import FOLDER, python_of
from tests.support.parts import environments_of, executor_of, task_settings
from tests.support.project import command_line, wait_until
from tests.support.world import HERMES, STOPS, World, hermes, results, template

pytestmark = pytest.mark.xdist_group("openenv")


def unused_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def url():
    port = unused_port()
    with subprocess.Popen([python_of("openenv"), FOLDER / "openenv_servers.py", str(port)]) as server:
        wait_until(lambda: listens(port) or server.poll() is not None)
        yield f"http://127.0.0.1:{port}"
        server.kill()


@pytest.fixture
def world(supervisor, stack, paths):
    async def start(chat=None, timeout=60, **args):
        settings = {"use": "openenv", "args": args, "timeout": timeout, "max_failure_share": 0.9}
        task = task_settings(environment=settings, rollout={"max_new_tokens": 200})
        executor = await executor_of(task, ["answer"], supervisor, stack, paths)
        tokenizer = tiny.tokenizer(chat or template())
        environments = await environments_of(task, tokenizer, STOPS, executor, supervisor, stack)
        return World(task, environments.of(task), Scorer(task, executor, supervisor), tokenizer)

    return start


def questions(group):
    return [episode.opening[0]["content"] for episode in group.episodes]


async def test_a_group_larger_than_the_servers_limit_gets_one_problem_and_samples_of_its_own(world, url, caplog):
    played = await world(url=f"{url}/echo")
    assert "only 3 of a group's" in caplog.text
    [question] = set(questions(await played.play(*[["raise"]] * 7)))
    assert sorted(request.samples for request in played.requests) == [1, 3, 3]
    assert len({request.seed for request in played.requests}) == 3
    assert len(played.group.episodes) == 7
    assert "asked for" in played.group.episodes[0].error

    number = question.split()[1]
    assert question == f"Say {number} for row 1."
    assert await played.rewards([number], ["x", f"<think>So.</think> {number}"]) == [1, 0.75]
    assert "text: Not x.\nturn: 1" in played.marked(played.group.episodes[1])
    assert questions(await played.play(["raise"], row=2))[0].split()[1] != number


async def test_an_action_of_several_fields_is_json_and_a_bad_one_is_shown_to_the_model(world, url):
    played = await world(url=f"{url}/board", reset={"highest": 1}, show=["text"])
    good = 'So ```json\n{"row": 2, "column": 3}\n```'
    assert await played.rewards([good], ["no idea", '{"row": "a"}', good]) == [6, 6]
    assert questions(played.group)[0].startswith("Say 1 for row 1.\n\nReply with a JSON object")
    told = [turn["content"] for turn in played.group.episodes[1].turns if "Error" in turn["content"]]
    assert "no action" in told[0]
    assert "column: Field required" in told[1]


async def test_tools_keep_each_episodes_state_and_earn_its_rewards(world, url):
    played = await world(HERMES, url=f"{url}/safe")
    assert await played.rewards([hermes("turn", by=2), hermes("turn", by=3)], [hermes("turn", by=2), "bye"]) == [
        1.125,
        0.125,
    ]
    assert questions(played.group) == ["Turn it to 5."] * 2
    first, second = await results(played, hermes("turn", by=1) + hermes("turn", by="far"))
    assert first == "It is at 1."
    assert second.startswith("Error: ")


async def test_a_server_that_ignores_the_seed_is_reported(world, url, caplog):
    await world(url=f"{url}/unseeded")
    assert "differently with one seed" in caplog.text


async def test_a_server_that_is_away_is_refused_at_the_start(world):
    with pytest.raises(InputError, match=r"no OpenEnv server answers.*`url`"):
        await world(url=f"http://127.0.0.1:{unused_port()}", timeout=1)


async def test_a_command_that_fails_is_refused_at_the_start(world):
    with pytest.raises(InputError, match="its command exited with code 3"):
        await world(command=["python", "-c", "exit(3)", "{port}"])


async def test_a_commands_server_is_started_again_and_ends_with_the_run(world, stack):
    command = [str(python_of("openenv")), str(FOLDER / "openenv_servers.py"), "{port}"]
    played = await world(command=command, reset={"highest": 1}, timeout=180)
    [lost] = (await played.play(["exit"])).episodes
    assert lost.fate is Fate.FAILED  # and not penalised
    assert await played.rewards(["1"]) == [1]

    worker_of_this_test = psutil.Process().children(recursive=True)
    servers = [process for process in worker_of_this_test if command[1] in command_line(process)]
    servers = [server for server in servers if server.ppid() != psutil.Process().pid]
    assert len(servers) == 1
    await stack.aclose()
    wait_until(lambda: not servers[0].is_running())


@pytest.mark.parametrize(
    ("fields", "reply", "action"),
    [
        ({"code": "string"}, 'print({"code": 1})', {"code": 'print({"code": 1})'}),
        ({"guess": "integer"}, "<answer>7</answer>", {"guess": "7"}),
        ({"guess": "integer"}, 'I say {"guess": 7}', {"guess": 7}),
        ({"path": "array"}, "It is [1, 2].", {"path": [1, 2]}),
        ({"guess": "integer"}, "<think>7", None),
    ],
)
def test_the_reply_is_the_value_of_an_actions_one_field(fields, reply, action):
    schema = {"properties": {name: {"type": kind} for name, kind in fields.items()}, "required": list(fields)}
    assert Actions(schema).read(reply) == action
