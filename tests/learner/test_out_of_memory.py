"""A step that runs out of memory is repeated in less, and gives the same gradient."""

import resource
from concurrent.futures import ProcessPoolExecutor

import psutil
import pytest
import torch
from torch.distributed.fsdp import FSDPModule
from torch.utils._python_dispatch import TorchDispatchMode

from grpo import RunError
from tests.learner.test_gradient import TEMPERATURE, assert_same_gradient, make_groups, make_learner, weights_of
from tests.learner.test_sharding import flat, on_ranks, with_lengths
from tests.support import naive, tiny
from tests.support.forked import CONTEXT


class FailingProduct(TorchDispatchMode):
    """Has one matrix product, of a forward or a backward pass, run out of memory."""

    def __init__(self, number):
        super().__init__()
        self.left = number

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        self.left -= operation is torch.ops.aten.mm.default
        if self.left == 0:
            self.left = -1
            raise torch.OutOfMemoryError("from outside")
        return operation(*arguments, **(options or {}))


def with_room_for(most_bytes):
    """Has a pass run out of memory when it keeps more than this for its backward pass."""
    kept = {}

    def keep(tensor):
        if not isinstance(tensor._base if tensor._base is not None else tensor, torch.nn.Parameter):
            kept[token := object()] = tensor.nbytes
            if sum(kept.values()) > most_bytes:
                kept.clear()
                raise torch.OutOfMemoryError("from outside")
            return tensor.detach(), token
        return tensor, None

    def release(packed):
        kept.clear()  # the backward pass has begun
        return packed[0]

    return torch.autograd.graph.saved_tensors_hooks(keep, release)


@pytest.mark.parametrize("settings", [{}, {"dtype": torch.bfloat16}, {"lora": {}, "kl_coef": 0.1}])
@pytest.mark.parametrize("product", [1, 25, 70])
def test_the_weights_are_those_of_a_step_that_had_the_final_settings_all_along(tiny_model, caplog, settings, product):
    groups = make_groups(naive.load(tiny_model))
    learner = make_learner(tiny_model, micro_batch_tokens=60, lr=1e-3, **settings)
    with FailingProduct(product):
        metrics = learner.backward(groups)
    (limit,) = {
        int(word.partition("=")[2].rstrip(".")) for word in caplog.text.split() if "micro_batch_tokens=" in word
    }
    assert limit <= 30
    untroubled = make_learner(tiny_model, micro_batch_tokens=limit, lr=1e-3, **settings)
    rounding = 1e-6 if "kl_coef" in settings else 0  # the reference may have been scored in the larger micro-batches
    assert untroubled.backward(groups) == pytest.approx(metrics, rel=0, abs=rounding)
    assert learner.update() == pytest.approx(untroubled.update(), rel=0, abs=rounding)
    torch.testing.assert_close(weights_of(learner), weights_of(untroubled), atol=rounding, rtol=0)


@pytest.mark.parametrize(
    ("most_bytes", "settings"),
    [(460_000, "micro_batch_tokens=24."), (150_000, "micro_batch_tokens=24 learner.activation_checkpointing=true.")],
)
def test_it_halves_the_micro_batch_then_checkpoints_and_keeps_that(tiny_model, caplog, most_bytes, settings):
    model = naive.load(tiny_model)
    groups, learner = make_groups(model), make_learner(tiny_model, micro_batch_tokens=80)
    with with_room_for(most_bytes):
        learner.backward(groups)
        learner.backward(groups)
    naive.dapo_loss(model, groups, TEMPERATURE).backward()
    assert_same_gradient(learner, model)
    (warning,) = caplog.messages
    assert f"{settings} Keep these settings" in warning


def test_only_an_episode_that_cannot_fit_alone_ends_the_run(tiny_model):
    groups, learner = make_groups(naive.load(tiny_model)), make_learner(tiny_model)
    message = "one episode of .. tokens, alone and with activation checkpointing"
    with with_room_for(1000), pytest.raises(RunError, match=message):
        learner.backward(groups)


def test_another_error_is_not_taken_for_a_lack_of_memory(tiny_model):
    groups, learner = make_groups(naive.load(tiny_model)), make_learner(tiny_model)
    groups[0][0].token_ids[0] = 10**6
    with pytest.raises(IndexError):
        learner.backward(groups)


def under_a_real_limit(folder, device):
    """A micro-batch would keep about 2 GB on a GPU, and gets 0.7. A CPU's would keep over 0.5 GB, and gets 0.35."""
    model = naive.load(folder)
    groups = with_lengths(model, [250] * (16 if device == "cuda" else 8))
    learner = make_learner(folder, device=device)
    naive.dapo_loss(model, groups, TEMPERATURE).backward()
    if device == "cuda":
        torch.cuda.set_per_process_memory_fraction(0.7e9 / torch.cuda.get_device_properties().total_memory)
    else:
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + int(0.35e9), -1))
    learner.backward(groups)
    assert_same_gradient(learner, model, 1e-3)
    return learner._passes.memory.micro_batch_tokens


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_real_allocation_failure(tmp_path, device):
    folder = tiny.save(tmp_path, intermediate_size=16384, initializer_range=0.02)
    with ProcessPoolExecutor(1, CONTEXT) as pool:
        assert pool.submit(under_a_real_limit, folder, device).result(150) < 2000


def steps_that_fail_on_one_rank(learner, groups, products):
    results = []
    for product in products:
        learner._passes.memory = type(learner._passes.memory)(40, False)
        with FailingProduct(product) as failing:
            learner.backward(groups)
        results.append((failing.left < 0, learner.ranks.all(learner.gradients)))
    return results


@pytest.mark.skipif(not hasattr(FSDPModule, "reset_iter_state"), reason="this torch can't repeat a sharded step")
@pytest.mark.parametrize(
    ("size", "per_node", "kl_coef", "stride"),
    [(2, 2, 0.1, 11), (4, 2, 0.0, 17)],
)
def test_ranks_agree_wherever_one_of_them_runs_out(tiny_model, size, per_node, kl_coef, stride):
    model = naive.load(tiny_model)
    groups, products = with_lengths(model, [15, 14, 13, 12] * size), range(1, 90, stride)
    settings = {"kl_coef": kl_coef}
    results = on_ranks(size, tiny_model, settings, steps_that_fail_on_one_rank, groups, products, per_node=per_node)
    naive.dapo_loss(model, groups, TEMPERATURE).backward()  # at the start, the KL term has no gradient
    expected = flat(naive.gradients(model))
    for failed, gradients in results:
        assert failed
        assert (flat(gradients) - expected).norm() < 5e-5 * expected.norm()
