"""Whole commands with a user's own server, and with an adapter that has added tokens."""

import pytest

from tests.model.test_in_and_out import adapter_with_two_tokens
from tests.support import naive, real_vllm, tiny
from tests.support.scripted_server import ScriptedServer


def test_eval_leaves_the_users_servers_alone(project, tiny_model):
    with ScriptedServer(tiny_model).running() as server:
        project.grpo("eval", "--config", project.configure({"generator.urls": [server.url], "data.holdout": 2}))
        project.expect(0, "leaves the servers of generator.urls alone", "The scores and the episodes are in")
    assert not server.calls


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("has_vllm", [False, pytest.param(True, marks=[pytest.mark.vllm, pytest.mark.timeout(600)])])
def test_an_adapter_with_added_tokens_trains(project, has_vllm):
    adapter_with_two_tokens(project.folder, modules_to_save=["embed_tokens", "lm_head"])
    settings = {"model.name": "adapter", "learner.steps": 2, "rollout.max_staleness": 0, "rollout.stop": ["<b>"]}
    if has_vllm:
        project.start(settings | {"generator.command": [real_vllm.PROGRAM, "serve"]}, env=real_vllm.ENVIRONMENT)
        project.process.wait(500)
        project.expect(0)
    else:
        project.train(settings)
    assert max(line["logprob_gap"] for line in project.metrics) < 2e-3
    assert naive.load(project.run_dir / "model").config.vocab_size == tiny.VOCABULARY + 2
