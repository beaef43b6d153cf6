"""The host must not wait for the GPU within a micro-batch, or the GPU would stand idle while the next one is packed."""

import traceback
import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from grpo.learner import packing, passes
from tests.learner.test_gradient import make_groups, make_learner
from tests.support import families, naive

aten = torch.ops.aten


class Waits(TorchDispatchMode):
    """Lists where a GPU would be waited for. The meta device plays it, and refuses shapes that depend on values."""

    def __init__(self):
        super().__init__()
        self.places = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves(args) if torch.is_tensor(leaf)]
        devices = {tensor.device.type for tensor in tensors if tensor.ndim or operation is aten._to_copy.default}
        if operation is aten._local_scalar_dense.default and args[0].is_meta:
            self._note()
            return True
        if operation is aten._to_copy.default and kwargs.get("device"):
            devices.add(kwargs["device"].type)
        is_non_blocking = kwargs.get("non_blocking") or (operation is aten.copy_.default and args[2:] == (True,))
        if len(devices) > 1 and not is_non_blocking:  # a copy, or indexing by a tensor of the host
            self._note()
        return operation(*args, **kwargs)

    def _note(self):
        self.places.append("".join(traceback.format_stack(limit=8)))


def test_the_usual_kinds_of_wait_are_seen():
    values = torch.ones(3, device="meta")
    with Waits() as waits:
        torch.ones(3).to("meta", non_blocking=True).add(torch.tensor(1.0))
        assert not waits.places
        values.sum().item()
        torch.ones(3).to("meta")
        values[torch.tensor([0, 1])]
        values.copy_(torch.ones(3))
    assert len(waits.places) == 4


@pytest.mark.parametrize(
    ("name", "settings"),
    [("qwen3", {}), ("gemma2", {"loss": "gspo"}), ("mistral", {"activation_checkpointing": True}), ("qwen3_moe", {})],
)
def test_a_micro_batch_never_waits(tmp_path, name, settings):
    [samples, *_] = make_groups(naive.load(families.save(tmp_path, name)))
    samples = [sample.with_array("episode_log_ratio", [0.0] * sample.trained_tokens) for sample in samples]
    trainer = make_learner(tmp_path, torch.bfloat16, **settings)
    runner = trainer.learner._passes
    trainer.learner.policy.root.to("meta")
    runner._models["policy"].packer = packing.Packed(torch.device("meta"), torch.bfloat16)
    totals = passes._Totals()
    with Waits() as waits:
        runner._forward_and_backward(trainer._loss, 1.0, totals, samples)
    assert totals.counts["tokens"]
    assert not waits.places, waits.places[0]


@pytest.mark.cuda
def test_a_step_on_a_gpu_waits_no_more_often_in_more_micro_batches(tiny_model):
    groups = make_groups(naive.load(tiny_model))
    counts = []
    for tokens in (10_000, 1):
        trainer = make_learner(tiny_model, torch.bfloat16, "cuda", micro_batch_tokens=tokens)
        trainer.backward(groups)  # the first call also sets libraries up
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                trainer.backward(groups)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        counts.append(sum("called a synchronizing" in str(warning.message) for warning in caught))
    assert 0 < counts[1] <= counts[0]
