from contextlib import nullcontext

import pytest

from grpo import InputError
from grpo.config import GeneratorConfig
from grpo.model.placement import Devices, Placement, check_shared_memory, place, visible_gpus

A, B, C, D, E = GPUS = ["GPU-8932f937", "MIG-1b2c", "7", "2", "5"]


@pytest.mark.parametrize(
    ("variable", "count", "expected"),
    [(None, 2, ["0", "1"]), ("", 0, []), (f"{A}, {B}", 2, [A, B]), ("3,1,-1,2", 2, ["3", "1"])],
)
def test_visible_gpus(variable, count, expected):
    assert visible_gpus(variable, count) == expected


@pytest.mark.parametrize(
    ("gpus", "kind", "settings", "learner_memory", "generators", "idle"),
    [
        (1, "owned", {}, 0.65, [Devices((A,), "cuda:0", 0.3)], ()),
        (1, "owned", {"gpu_memory": 0.5}, 0.45, [Devices((A,), "cuda:0", 0.5)], ()),
        (1, "embedded", {}, 1, [Devices((A,), "cuda:0", 0.3)], ()),
        (2, "embedded", {}, 1, [Devices((B,), "cuda:1", 0.9)], ()),
        (2, "attached", {}, 1, [], (B,)),
        (3, "owned", {}, 1, [Devices((B,), "cuda:1", 0.9)], (C,)),
        (2, "owned", {"replicas": 2}, 0.65, [Devices((A,), "cuda:0", 0.3), Devices((B,), "cuda:1", 0.9)], ()),
        (
            5,
            "owned",
            {"replicas": 2, "tensor_parallel": 2},
            1,
            [Devices((B, C), "cuda:1", 0.9), Devices((D, E), "cuda:3", 0.9)],
            (),
        ),
    ],
)
def test_places(gpus, kind, settings, learner_memory, generators, idle):
    placement = place(GPUS[:gpus], GeneratorConfig(**settings), kind)
    assert placement == Placement(Devices((A,), "cuda:0", learner_memory), tuple(generators), idle)
    assert placement.shares_a_gpu == any(A in devices.gpus for devices in generators)


def test_without_gpus_all_is_on_the_cpu():
    assert place([], GeneratorConfig(replicas=2), "owned") == Placement(Devices(), (Devices(), Devices()))


@pytest.mark.parametrize(
    ("gpus", "settings", "message"),
    [(2, {"replicas": 3}, "needs 3 GPUs"), (1, {"gpu_memory": 0.9}, "no room"), (0, {"tensor_parallel": 2}, "no GPU")],
)
def test_impossible_places(gpus, settings, message):
    with pytest.raises(InputError, match=message):
        place(GPUS[:gpus], GeneratorConfig(**settings), "owned")


def test_several_ranks_take_the_first_gpus_and_share_as_few_as_can_be():
    apart = place(GPUS, GeneratorConfig(replicas=2), "owned", learners=2)
    assert apart == Placement(
        Devices((A, B), "cuda:0"), (Devices((C,), "cuda:2", 0.9), Devices((D,), "cuda:3", 0.9)), (E,)
    )
    tight = place(GPUS, GeneratorConfig(replicas=2), "owned", learners=4)
    assert tight == Placement(
        Devices((A, B, C, D), "cuda:0", 0.65), (Devices((D,), "cuda:3", 0.3), Devices((E,), "cuda:4", 0.9))
    )
    assert place(GPUS, GeneratorConfig(), "embedded", learners=5).generators == (Devices((A,), "cuda:0", 0.3),)
    with pytest.raises(InputError, match="Lower --nproc-per-node"):
        place(GPUS, GeneratorConfig(), "attached", learners=6)


def test_servers_beside_the_learner_split_a_cpus_cores():
    placement = place([], GeneratorConfig(replicas=2), "owned", learners=1, cores=8)
    assert [devices.threads for devices in (placement.learner, *placement.generators)] == [4, 2, 2]


def test_without_a_learner_servers_get_all_of_a_node():
    two = GeneratorConfig(replicas=2)
    assert place([], two, "owned", learners=0, cores=8).generators == (Devices(threads=4),) * 2
    placement = place(GPUS[:3], two, "owned", learners=0)
    assert (placement.generators, placement.idle) == (
        (Devices((A,), "cuda:0", 0.9), Devices((B,), "cuda:1", 0.9)),
        (C,),
    )


@pytest.mark.parametrize(
    ("gpus", "kind", "needs"), [(0, "owned", "vLLM"), (2, "owned", "NCCL"), (1, "owned", None), (0, "embedded", None)]
)
def test_a_containers_64_mb_of_shared_memory_do_or_are_refused_with_the_flag(gpus, kind, needs):
    placement = place(GPUS[:gpus], GeneratorConfig(), kind)
    check_shared_memory(placement, kind, 1 << 30)
    with pytest.raises(InputError, match=f"64 MB, too little for {needs}.*--shm-size") if needs else nullcontext():
        check_shared_memory(placement, kind, 64 << 20)
