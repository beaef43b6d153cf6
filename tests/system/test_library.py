"""`grpo.train` and `grpo.train_async`, in the caller's process."""

import asyncio
import gc
import logging
import os
import signal
import threading
import traceback

import psutil
import pytest
import torch

import grpo
from tests.support.project import ENDLESS, reward, wait_until
from tests.support.scripted_server import COMPLETE, Fault, ScriptedServer


def handlers():
    return [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]


def test_a_background_exception_is_raised_in_the_caller(project, tiny_model):
    before = handlers()
    with (
        ScriptedServer(tiny_model, [Fault(COMPLETE, "huge id")]).running() as server,
        pytest.raises(OverflowError) as caught,
    ):
        project.train({"generator.urls": [server.url]})
    shown = "".join(traceback.format_exception(caught.value))
    assert "in _roll_out" in shown
    assert "part 'rollout'" in shown
    assert handlers() == before


async def test_in_a_notebook_an_interrupt_saves_and_returns(project):
    """As in Jupyter, a loop is running on the thread that calls."""

    def interrupt():
        wait_until(lambda: project.metrics)
        os.kill(os.getpid(), signal.SIGINT)

    before = handlers()
    (thread := threading.Thread(target=interrupt)).start()
    result = project.train(ENDLESS)
    thread.join()
    assert (result.state, result.stop_reason, result.model_dir) == ("stopped", "SIGINT", None)
    assert project.checkpoints[-1] == f"step-{result.step:06d}"
    assert handlers() == before


async def test_cancelling_the_async_form_saves_first(project):
    run = asyncio.ensure_future(grpo.train_async(project.config(ENDLESS)))
    await asyncio.to_thread(wait_until, lambda: project.metrics)
    run.cancel()
    with pytest.raises(asyncio.CancelledError):
        await run
    assert (project.status["state"], project.status["checkpoint_step"]) == ("stopped", len(project.metrics))


@pytest.mark.timeout(400)
async def test_twenty_runs_leak_nothing(project, tiny_model):
    def census():
        me = psutil.Process()
        gc.collect()
        models = sum(issubclass(type(thing), torch.nn.Module) for thing in gc.get_objects())
        threads = sorted(thread.name for thread in threading.enumerate())
        held = logging.getLogger("grpo").handlers, torch.get_num_threads(), models
        return threads, len(asyncio.all_tasks()), me.num_fds(), me.children(recursive=True), *held

    async def run(number):
        settings = {"run.dir": str(project.folder / str(number)), "learner.steps": 2, "rewards": [reward("low_ids")]}
        if number % 2:
            settings["rewards"] = [reward("misbehaving", args={"how": "raise"})]
        with ScriptedServer(tiny_model).running() as server:
            generator = {"backend": "vllm", "urls": [server.url]} if number % 4 > 1 else {"backend": "transformers"}
            config = project.config(settings).model_dump() | {"generator": generator}
            outcome = await asyncio.gather(grpo.train_async(grpo.Config(**config)), return_exceptions=True)
        assert isinstance(outcome[0], grpo.RunError if number % 2 else grpo.Result)
        await asyncio.sleep(0)

    await run(-2)  # libraries set themselves up at their first use
    await asyncio.sleep(0)
    before = census()
    for number in range(20):
        await run(number)
    await asyncio.sleep(0)
    assert census() == before
