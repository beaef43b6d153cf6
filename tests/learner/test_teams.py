"""Context parallelism within one process: attention of each kind, and the models that are refused."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from grpo import InputError
from grpo.config import LearnerConfig
from grpo.learner.distributed.context import Team
from grpo.learner.layout import check_context_parallel
from grpo.learner.policy import LearnerSettings, Root
from grpo.learner.scoring import Scoring
from grpo.model.source import Source
from tests.learner.test_gradient import DENSE, TEMPERATURE, make_groups
from tests.support import families, naive, tiny


def settings_of(lora=None, teacher=None, **config):
    teacher = teacher and Source.open(str(teacher))
    weight = 0.5 if teacher else 0.0
    return LearnerSettings(LearnerConfig(**config), 512, 512, TEMPERATURE, lora, teacher=teacher, teacher_weight=weight)


def assert_close(ours, theirs, tolerance=5e-5):
    assert list(ours) == list(theirs)
    ours, theirs = (torch.cat([part.flatten() for part in named.values()]) for named in (ours, theirs))
    assert (ours - theirs).norm() < tolerance * theirs.norm()


def teams_of_threads(size):
    """Stands in for NCCL, which takes only one rank for each GPU."""
    barrier = threading.Barrier(size, timeout=150)
    sent_by = {}

    def all_to_all(member, sent):
        sent_by[member] = sent
        barrier.wait()
        received = torch.stack([sent_by[other][member] for other in range(size)])
        barrier.wait()
        return received

    return [Team(size, member, partial(all_to_all, member)) for member in range(size)]


def backward_of(scoring, samples):
    with torch.autograd.set_multithreading_enabled(False):  # a GPU has one thread for all backward passes
        batch = scoring.packer.micro_batch(samples)
        logprobs, _ = scoring(batch)
        (logprobs * batch.arrays["advantages"]).sum().backward()


_BY_POSITION = {"rope_type": "default", "rope_theta": 1e4, "llama_4_scaling_beta": 0.5}
_BY_POSITION |= {"original_max_position_embeddings": 8}


@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [("cpu", torch.float32, 5e-5), pytest.param("cuda", torch.bfloat16, 0.05, marks=pytest.mark.cuda)],
)
@pytest.mark.parametrize(
    ("size", "kind", "changes"),
    [
        (3, "llama", {"num_attention_heads": 6, "num_key_value_heads": 2, "hidden_size": 96}),
        (2, "mistral", families.FAMILIES["mistral"].text),
        (2, "gemma2", families.FAMILIES["gemma2"].text),
        (2, "deepseek_v3", families.FAMILIES["deepseek_v3"].text | DENSE),
        (2, "ministral3", {"rope_parameters": _BY_POSITION}),  # it scales its queries by their positions
    ],
)
def test_the_members_gradients_add_up_to_the_naive_one(tmp_path, device, dtype, tolerance, size, kind, changes):
    """On a GPU, the exchanged heads go through the flash kernel."""
    model = naive.load(tiny.save(tmp_path, kind, **changes))
    groups = make_groups(model)
    source = Source.open(str(tmp_path))
    roots = [Root(source.load(dtype)).to(device) for _ in range(size)]
    members = [
        Scoring("learner", root, source, settings_of(), torch.device(device), dtype, team)
        for root, team in zip(roots, teams_of_threads(size), strict=True)
    ]
    with ThreadPoolExecutor(size) as pool:
        list(pool.map(backward_of, members, [[one for group in groups for one in group]] * size))
    sum((now * advantage).sum() for now, _, advantage, _ in naive._episodes(model, groups, TEMPERATURE)).backward()
    expected = naive.gradients(model)
    summed = {name: sum(root.model.get_parameter(name).grad.float().cpu() for root in roots) for name in expected}
    assert_close(summed, expected, tolerance)


@pytest.mark.parametrize(
    ("policy", "teacher", "size", "message"),
    [
        ("lfm2", None, 2, "a lfm2 model, as it has conv layers. Set it to 1"),
        ("llama4_text", None, 2, "a llama4_text model"),
        ("llama", "qwen3_next", 2, "teacher, a qwen3_next model, as it has linear_attention layers"),
        ("llama", None, 3, "is 3, .* 4 attention heads. It may be 1, 2, 4."),
        ("llama", "qwen3", 4, "is 4, .*teacher.* 2 attention heads. It may be 1, 2."),
    ],
)
def test_what_teams_cannot_serve_is_refused_by_its_config(tmp_path, policy, teacher, size, message):
    families.save(tmp_path / "policy", policy, num_attention_heads=4)
    settings = settings_of(teacher=teacher and families.save(tmp_path / "teacher", teacher), context_parallel=size)
    (tmp_path / "policy" / "model.safetensors").unlink()
    with pytest.raises(InputError, match=f"learner.context_parallel: .*{message}"):
        check_context_parallel(Source.open(str(tmp_path / "policy")), settings, torch.float32)


def test_a_model_that_fails_the_trial_of_a_pack_is_refused(tmp_path):
    source = Source.open(str(tiny.save(tmp_path, sliding_window=8)))
    root = Root(source.load(torch.float32))
    with pytest.raises(InputError, match=r"context_parallel: .*do not pass on the sliding window"):
        Scoring("learner", root, source, settings_of(), torch.device("cpu"), torch.float32, Team(2))
