"""Classes of tools, tools beside a class, messages as observations, and MCP servers. The model's turns are scripted."""

import socket
import subprocess
import sys

import pytest

from grpo import InputError, RunError
from grpo.types import Fate
from tests.support.project import SUPPORT, wait_until
from tests.support.world import HERMES, hermes, results, template

# In the form that TRL's environment_factory takes.
COUNTER = '''
import os, threading

class Counter:
    def reset(self, **row) -> str:
        self.count, self.seen, self.lock, self.large = row["answer"], set(), threading.Lock(), list(range(10**5))
        return f" From {self.count}."

    def step(self, size: int) -> str:
        """Counts on.

        Args:
            size: By how much.
        """
        if size < 0:
            os._exit(1)
        self.count += size
        self.seen.add(size)
        return str(self.count)

    async def peek(self) -> int:
        """Shows the count."""
        return self.count

    def close(self): ...
    def _helper(self): ...

class Rewarded(Counter):
    def get_reward(self) -> float:
        return self.count / 10

def sizes(environments, **_): return [100 * len(one.seen) for one in environments]
def locked(environments): return [one.large for one in environments]
def double(number: int) -> int: "Doubles."; return 2 * number
'''


async def test_the_methods_of_a_trl_class_are_tools_with_a_state_for_each_episode(world):
    played = await world(chat=HERMES, code=COUNTER, use="Rewarded", tools=["double"], rewards=["sizes"], max_turns=3)
    assert [tool["function"]["name"] for tool in played.arguments["tools"]] == ["double", "peek", "step"]
    assert list(played.arguments["tools"][2]["function"]["parameters"]["properties"]) == ["size"]
    one = hermes("step", size=1)
    two = hermes("step", size=2)
    turns = [two, hermes("peek") + hermes("double", number=4), "End"]
    first, second, endless = (await played.play(turns, [hermes("step", size="x"), "End"], [one, one, two])).episodes
    assert played.tokenizer.decode(played.group.prompt.token_ids).endswith("user: Q From 1.<|end|>\n<|assistant|>")
    assert [turn["content"] for turn in first.turns if turn["role"] == "tool"] == ["3", "3", "8"]
    assert second.turns[1]["content"].startswith("Error: size: Input should be a valid integer")
    assert [e.rewards for e in (first, second)] == [
        {"sizes": 100, "environment": 0.3},
        {"sizes": 0, "environment": 0.1},
    ]
    assert (endless.rewards["environment"], endless.cut_by) == (0.5, "environment.max_turns")


async def test_a_class_of_tools_is_replayed_when_another_episode_kills_its_worker(world):
    played = await world(chat=HERMES, code=COUNTER, use="Rewarded")
    calls = [hermes("step", size=1)] * 4
    innocent, culprit = (await played.play([*calls, "End"], [hermes("step", size=2), hermes("step", size=-1)])).episodes
    assert (innocent.reward, culprit.reward, culprit.is_penalized) == (0.5, 0, True)


async def test_a_reward_is_told_which_attributes_it_gets(world):
    played = await world(chat=HERMES, code=COUNTER, use="Counter", rewards=["locked"])
    with pytest.raises(RunError, match=r"plain data.*`large`"):  # noqa: PT012
        for _ in range(4):
            await played.play(["End"])


async def test_a_class_of_tools_needs_a_reward(world):
    with pytest.raises(InputError, match=r"`get_reward`.*`rewards`"):
        await world(chat=HERMES, code=COUNTER, use="Counter")


TALKER = """
class Talker:
    def reset(self):
        return [{"role": "system", "content": "Rules"}, {"role": "user", "content": "Go"}]

    def step(self, text):
        return [{"role": text, "content": "Note"}, {"role": "user", "content": "<|end|>"}], 1, text == "bye"

def double(number: int) -> int: "Doubles."; return 2 * number
def opening(prompts, completions): return [10 * len(prompts[0]) + (completions[0][0]["role"] == "assistant")]
"""


async def test_a_call_goes_to_the_tools_and_any_other_turn_to_step_which_may_answer_with_messages(world):
    played = await world(chat=HERMES, code=TALKER, use="Talker", tools=["double"], rewards=["opening"])
    call = hermes("double", number=2)
    (episode,) = (await played.play([call, "system", "bye"])).episodes
    assert played.tokenizer.decode(played.group.prompt.token_ids).replace("<|end|>\n", "|") == (
        "<s>double;user: Q|system: Rules|user: Go|<|assistant|>"
    )
    assert played.marked(episode).replace("<|end|>", "|").replace("\n", "").replace("<|assistant|>", "") == (
        f"[{call}|]tool: 4|[system|]system: Note|user: ||[bye|]"
    )
    assert episode.rewards == {"opening": 31, "environment": 2}
    with pytest.raises(RunError, match="role system, user or tool"):
        await played.play(["assistant"])


async def test_a_message_that_the_template_would_drop_is_refused(world):
    played = await world(
        chat=template().replace("in messages", "in messages if m.role != 'system'"), code=TALKER, use="Talker"
    )
    with pytest.raises(InputError, match="system message 'Note'"):
        await played.play(["system", "bye"])


ONE = "def one(completions): return [1] * len(completions)"


async def test_an_mcp_servers_tools_are_called_and_its_crash_costs_one_episode(world):
    played = await world(chat=HERMES, code=ONE, mcp=[["python", str(SUPPORT / "mcp_server.py")]], rewards=["one"])
    assert played.arguments["tools"][0]["function"]["description"] == "Halves an even number."
    even, odd = await results(played, hermes("halve", number=8) + hermes("halve", number=3))
    assert even == "4"
    assert odd.startswith("Error: ")
    assert odd.endswith("it is odd")
    assert (await played.play([hermes("halve", number=-1), "bye"])).episodes[0].fate is Fate.FAILED
    assert await results(played, hermes("halve", number=2)) == ["1"]


async def test_an_mcp_server_at_a_url_serves_beside_a_plain_class(world):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(address) == 0

    with subprocess.Popen([sys.executable, SUPPORT / "mcp_server.py", str(address[1])]) as server:
        try:
            wait_until(listens)
            played = await world(chat=HERMES, code=TALKER, use="Talker", mcp=[f"http://127.0.0.1:{address[1]}/mcp"])
            assert await results(played, hermes("halve", number=8)) == ["4"]
        finally:
            server.kill()
    assert (await played.play([hermes("halve", number=8), "bye"])).episodes[0].fate is Fate.FAILED


async def test_an_mcp_server_that_does_not_start_is_refused(world):
    with pytest.raises(
        InputError, match=r"environment: the MCP server false does not answer: .*Run that command.*\n.*sandbox"
    ):
        await world(chat=HERMES, code=ONE, mcp=[["false"]], rewards=["one"])
