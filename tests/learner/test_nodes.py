"""What changes when the learner's ranks are on several nodes."""

import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather

from grpo import RunError
from grpo.learner.distributed.ranks import COLLECTIVE_TIMEOUT, Ranks
from tests.learner.test_gradient import make_groups, make_learner
from tests.support import naive
from tests.support.forked import CONTEXT, rank_environments
from tests.support.project import PRIVATE_NETWORK, ROOT


def with_free_memory(count):
    return mock.patch.object(psutil, "virtual_memory", return_value=SimpleNamespace(available=count))


def layout_with(folder, ranks, sharding, free):
    with with_free_memory(free):
        learner = make_learner(folder, ranks=ranks, sharding=sharding).learner
    mesh = next(learner.policy.root.parameters()).device_mesh
    backends = [group._get_backend(torch.device("cpu")) for group in mesh.get_all_groups()]
    assert {backend.options._timeout for backend in backends} == {COLLECTIVE_TIMEOUT}
    with with_free_memory(1.5 * learner.checkpoint_bytes):
        return tuple(mesh.shape), learner.snapshot_bytes / learner.checkpoint_bytes, learner._take_snapshot_on_rank()


def on_two_nodes(environment, folder):
    os.environ.update(environment)
    ranks, _ = Ranks.join(100)
    is_short_of_memory = ranks.rank == 3
    layouts = [
        layout_with(folder, ranks, "auto", 10**12),
        layout_with(folder, ranks, "auto", 1000 if is_short_of_memory else 10**12),
        layout_with(folder, ranks, "hybrid", 1000),
    ]
    learner = make_learner(folder, ranks=ranks, sharding="full").learner
    samples = make_groups(naive.load(folder))[0]
    failing = mock.patch.object(DefaultAllGather, "__call__", side_effect=RuntimeError("can't allocate memory"))
    with failing, pytest.raises(RunError, match="inside a collective"):
        learner._passes._score_on_rank([samples], "policy")
    return layouts


def test_auto_sharding_and_the_guard_on_a_snapshot_go_by_what_a_node_holds(tiny_model):
    with rank_environments(4, per_node=2) as environments, ProcessPoolExecutor(4, CONTEXT) as pool:
        running = [pool.submit(on_two_nodes, environment, tiny_model) for environment in environments]
        by_rank = [one.result(150) for one in running]
    hybrid = ((2, 2), 1, False)
    full = ((4,), 0.5, True)
    assert by_rank == [[hybrid, full, hybrid]] * 4


@pytest.mark.parametrize(
    "error",
    [
        torch.distributed.DistBackendError("unhandled cuda error. Last error: Cuda failure 2 'out of memory'"),
        RuntimeError("NCCL Error 1: unhandled cuda error: out of memory"),
    ],
)
def test_a_rank_does_not_recover_alone_when_nccl_runs_out_of_memory(tiny_model, error):
    groups = make_groups(naive.load(tiny_model))
    learner = make_learner(tiny_model)
    with mock.patch.object(torch.Tensor, "backward", side_effect=error) as backward:
        with pytest.raises(RunError, match="inside a collective"):
            learner.backward(groups)
        assert backward.call_count == 1


# Node 0's own name leads to 127.0.1.1, as on Debian. The store's values are what the other node would have written.
CHOOSE = """
from grpo.learner.distributed.interface import interface_towards_the_others as choose
class Store(dict):
    def set(self, key, value): self[key] = value
    def multi_get(self, keys): return [self[key].encode() for key in keys]
print(choose(Store({"address/1": "10.2.0.9"}), 0, 2, "127.0.1.1"))
print(choose(Store(), 1, 2, "10.1.0.9"))
print(choose(Store({"address/1": "127.0.0.1"}), 0, 2, "127.0.1.1"))
"""
TWO_INTERFACES = """
ip link add first type veth peer name second
ip address add 10.1.0.1/24 dev first; ip link set first up
ip address add 10.2.0.1/24 dev second; ip link set second up
exec "$@"
"""


def test_gloo_gets_the_interface_that_leads_to_the_other_nodes():
    command = [*PRIVATE_NETWORK, "sh", "-ec", TWO_INTERFACES, "-", sys.executable, "-c", CHOOSE]
    chosen = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True, timeout=60).stdout
    assert chosen.split() == ["second", "first", "lo"]
