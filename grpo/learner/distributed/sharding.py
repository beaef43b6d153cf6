"""Shards a model with FSDP2: each rank keeps a slice of every weight, and gathers a layer at a time."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.distributed_c10d import _set_pg_timeout
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_collectives import (
    DefaultAllGather,
    DefaultAllocMixin,
    DefaultReduceScatter,
)
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from grpo.learner.distributed.context import Team
from grpo.learner.distributed.ranks import COLLECTIVE_TIMEOUT, Ranks
from grpo.model.unloaded import Blueprint


def new_mesh(ranks: Ranks, device: torch.device, hybrid: bool) -> DeviceMesh:
    """Lays the ranks out. Hybrid sharding gives each node a whole copy, so only gradients cross the network."""
    if hybrid and ranks.can_shard_by_node():
        sizes = {"node": ranks.size // ranks.on_this_node, "shard": ranks.on_this_node}
    else:
        sizes = {"shard": ranks.size}
    mesh = init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    for group in mesh.get_all_groups():  # a new group gets torch's default, and not the main group's
        _set_pg_timeout(COLLECTIVE_TIMEOUT, group)
    return mesh


class Collectives:
    """Counts a pass's collectives, so that a rank whose pass broke off can make up for those that it still owes.

    The other ranks wait for it in their next collective. But every pass makes the same ones in the same order, so it
    runs a pass on a few tokens, and leaves out those that it had made. A pass that goes well pays nothing for this.
    """

    def __init__(self, mesh: DeviceMesh) -> None:
        self.is_broken = False  # whether one has raised, so that nobody knows if the other ranks saw it
        self._mesh = mesh
        self._roots: list[Any] = []
        self._made = 0  # collectives, in this pass
        self._to_skip = 0  # those that a pass had made before it broke off
        self._is_last = False  # whether this is the last pass of its step

    @property
    def can_catch_up(self) -> bool:
        return hasattr(FSDPModule, "reset_iter_state")  # torch 2.11 lacks it

    def shard(self, root: Any, layers: list[Any], dtype: torch.dtype) -> None:
        """Shards each layer, and the rest as one unit, so that tied embeddings stay one weight."""
        precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for module in (*layers, root):
            fully_shard(module, mesh=self._mesh, mp_policy=precision, reshard_after_forward=True)
            module.set_custom_all_gather(_Counted(self, DefaultAllGather()))
            module.set_custom_reduce_scatter(_Counted(self, DefaultReduceScatter()))
        self._roots.append(root)

    def new_team(self, size: int) -> Team:
        """Returns this rank's team for context parallelism. Its ranks are neighbours, so as a rule on one node."""
        if size == 1:
            return Team()
        group, _ = dist.new_subgroups(size, timeout=COLLECTIVE_TIMEOUT)

        def all_to_all(sent: torch.Tensor) -> torch.Tensor:
            received = torch.empty_like(sent)
            self.make(dist.all_to_all_single, received, input=sent, group=group)
            return received

        return Team(size, group.rank(), all_to_all)

    def begin_pass(self, is_last: bool) -> None:
        self._made = 0
        self._is_last = is_last
        self._reduce_across_nodes(is_last)

    def restart_pass(self) -> None:
        """Makes the next pass finish the one that broke off. The gradient is then of no use."""
        self.reset()
        self._to_skip = self._made
        self._reduce_across_nodes(self._is_last and not self._to_skip)

    def reset(self) -> None:
        """Drops what FSDP holds of an unfinished step."""
        for root in self._roots:
            root.reset_iter_state()

    def make(self, collective: Callable[..., Any], output_tensor: torch.Tensor, **arguments: Any) -> Any:
        """Makes one collective and counts it, unless the pass that broke off had made it already."""
        if not self._to_skip:
            self._made += 1
            try:
                return collective(output_tensor, **arguments)
            except Exception:
                self.is_broken = True
                raise
        output_tensor.zero_()
        self._to_skip -= 1
        if not self._to_skip:  # an all-reduce follows its reduce-scatter at once, so those were made too
            self._reduce_across_nodes(self._is_last)
        return None

    def _reduce_across_nodes(self, wanted: bool) -> None:
        """Sets whether nodes add up their gradients, which with hybrid sharding only a step's last pass does."""
        if self._mesh.ndim > 1:
            self._roots[0].set_requires_all_reduce(wanted)


class _Counted(DefaultAllocMixin):
    def __init__(self, collectives: Collectives, collective: Callable[..., Any]) -> None:
        self._collectives = collectives
        self._collective = collective

    def __call__(self, **arguments: Any) -> Any:
        return self._collectives.make(self._collective, **arguments)


@torch.no_grad()
def fill(root: torch.nn.Module, blueprint: Blueprint, device: torch.device) -> None:
    """Gives the blueprint's model, which is sharded under `root`, room on the device, and reads this rank's rows."""
    buffers = dict(root.named_buffers(remove_duplicate=False))
    root.to_empty(device=device)
    for name, values in buffers.items():
        root.get_buffer(name).copy_(values)
    sharded: Any
    for name, sharded in blueprint.model.named_parameters():
        shape, offset = compute_local_shape_and_global_offset(sharded.shape, sharded.device_mesh, sharded.placements)
        if shape[0]:  # a tensor may have fewer rows than there are ranks
            sharded.to_local().copy_(blueprint.read(name, slice(offset[0], offset[0] + shape[0])))
