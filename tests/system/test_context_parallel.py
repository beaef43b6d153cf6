"""Context parallelism in a whole run, and in `grpo check`."""

import shutil

import pytest

from grpo import InputError
from tests.support import tiny
from tests.system.test_torchrun import forked_ranks

SHARED = {"learner.context_parallel": 2}


def test_a_team_trains_and_one_rank_resumes_its_run_with_the_same_steps(project):
    settings = {"rollout.max_staleness": 0, "learner.kl_coef": 0.01, "learner.steps": 4, "checkpoint.every": 2}
    with forked_ranks(project, 2, settings | SHARED):
        project.expect(0, "2 share each micro-batch", seconds=170, hard_exit=True)
    assert max(line["logprob_gap"] for line in project.metrics) < 1e-3
    norms = [line["grad_norm"] for line in project.metrics]
    shutil.rmtree(project.run_dir / "checkpoints" / "step-000004")
    shutil.rmtree(project.run_dir / "model")
    with pytest.raises(InputError, match=r"context_parallel: is 2.*GRPO_RANKS=2.*This run has 1"):
        project.train()
    project.train({"learner.context_parallel": 1})
    assert [line["grad_norm"] for line in project.metrics] == pytest.approx(norms, rel=1e-2, abs=1e-4)


def test_the_run_and_the_check_refuse_a_number_that_does_not_divide_the_heads(project, tmp_path):
    settings = SHARED | {"model.name": str(tiny.save(tmp_path / "odd", num_attention_heads=3, hidden_size=96))}
    project.grpo("check", "--config", project.configure(settings))
    project.expect(2, "learner.context_parallel: is 2", "It may be 1, 3.")
    with forked_ranks(project, 2):
        project.expect(2, "learner.context_parallel: is 2", "It may be 1, 3.", hard_exit=True)
    assert "Learner:" not in project.output
