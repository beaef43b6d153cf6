"""The choice of a flash kernel. On a CPU, stand-ins play the packages. The `cuda` test runs what is installed."""

import itertools
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from grpo.model import attention, flash
from tests.model.test_attention import plain_varlen

CPU = torch.device("cpu")
LENGTHS, PREFIXES = [150, 90, 70], [0, 150, 140]
SCORINGS = {"plain": {}, "window": {"window": 33}, "cap": {"cap": 1.5}, "sinks": {"sinks": True}}


def documented(q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal, **options):
    """What both packages' `flash_attn_varlen_func` is documented to compute."""
    assert causal
    assert (max_seqlen_q, max_seqlen_k) == (cu_seqlens_q.diff().max(), cu_seqlens_k.diff().max())
    outputs = []
    for own, seen in zip(itertools.pairwise(cu_seqlens_q), itertools.pairwise(cu_seqlens_k), strict=True):
        query = q[slice(*own)].float().unflatten(1, (k.shape[1], -1)).permute(1, 2, 0, 3)[None]
        key, value = (part[slice(*seen)].float().transpose(0, 1)[None] for part in (k, v))
        offset = key.shape[2] - query.shape[3]
        left, right = options.get("window_size", (len(k), 0))
        allowed = torch.ones(1, query.shape[3], key.shape[2], dtype=torch.bool).tril(offset + right).triu(offset - left)
        scoring = attention.Scoring(softmax_scale, None, options["softcap"], options.get("learnable_sink"))
        output = attention.attend(query, key, value, attention.additive_mask(allowed, torch.float32), scoring)
        outputs.append(output[0].flatten(0, 1).transpose(0, 1))
    return torch.cat(outputs).to(q.dtype)


@pytest.fixture(autouse=True)
def choose_anew(caplog):
    caplog.set_level("INFO")
    flash.best_kernel.cache_clear()
    yield
    flash.best_kernel.cache_clear()


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Sets the card's generation, and installs a function as each of these versions of FlashAttention."""

    def set_up(generation, versions, function=documented):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (generation, 0))
        monkeypatch.setattr(flash, "varlen_attn", plain_varlen)
        modules = {
            3: ("flash_attn_interface", function),
            4: ("flash_attn.cute", lambda *parts, **options: (function(*parts, **options), None)),
        }
        for version in versions:
            folder = tmp_path / f"flash_attn_{version}-1.0.dist-info"
            folder.mkdir()
            (folder / "METADATA").write_text(f"Name: flash_attn_{version}\nVersion: 1.0\n")
            name, entry = modules[version]
            monkeypatch.setitem(sys.modules, name, SimpleNamespace(flash_attn_varlen_func=entry))
        monkeypatch.setattr(flash.importlib.metadata, "distributions", only_from(tmp_path))

    return set_up


def only_from(folder):
    return partial(flash.importlib.metadata.distributions, path=[str(folder)])


def assert_attends_rightly(device, scoring, size=16, value_size=16):
    """Runs a pack under activation checkpointing, which notices if the first call saves a trial's tensors."""
    torch.manual_seed(0)
    shapes = [(1, 4, 310, size), (1, 2, 310, size), (1, 2, 310, value_size), (4,)]
    drawn = [torch.randn(shape).bfloat16() for shape in shapes]

    def run(device, dtype):
        blocks = attention.Blocks(LENGTHS, PREFIXES, device, dtype)
        blocks._flash = dtype == torch.bfloat16
        *parts, sinks = leaves = [part.to(device, dtype, copy=True).requires_grad_() for part in drawn]
        options = scoring | {"sinks": sinks + 3 if "sinks" in scoring else None}
        output = checkpoint(blocks, *parts, attention.Scoring(size**-0.5, **options), use_reentrant=False)
        output.float().square().sum().backward()
        return [output.detach(), *(leaf.grad for leaf in leaves if leaf.grad is not None)]

    for ours, exact in zip(run(device, torch.bfloat16), run(CPU, torch.float32), strict=True):
        assert (ours.cpu() - exact).norm() < 0.03 * exact.norm()


@pytest.mark.parametrize(
    ("generation", "versions", "scoring", "told"),
    [
        (8, [3, 4], "plain", "FlashAttention 2, for heads of size 16.\n"),
        (9, [], "window", "FlashAttention 2, for heads of size 16 with a window. The package flash-attn-3"),
        (9, [3, 4], "plain", "FlashAttention 3"),
        (9, [3], "window", "FlashAttention 3"),
        (9, [3], "cap", "FlashAttention 3"),
        (9, [3], "sinks", "no flash kernel, for heads of size 16 with sinks. The package flash-attn-4"),
        (9, [3, 4], "sinks", "FlashAttention 4"),
        (10, [3, 4], "window", "FlashAttention 4"),
        (12, [3, 4], "plain", "FlashAttention 2"),
    ],
)
def test_a_layer_gets_the_newest_kernel_that_suits_it(machine, caplog, generation, versions, scoring, told):
    machine(generation, versions)
    assert_attends_rightly(CPU, SCORINGS[scoring], value_size=8)
    assert f"Attention: {told}" in caplog.text
    assert caplog.text.count("Attention:") == 1


def refusing(*_, **__):
    raise AssertionError("this head size is not supported")


def without_a_window(*parts, window_size=None, **options):
    return documented(*parts, **options)


def without_the_keys_gradient(q, k, v, **options):
    return documented(q, k.detach() + 0 * k, v, **options)


@pytest.mark.parametrize(
    ("function", "cause"),
    [(refusing, "is not supported"), (without_a_window, "other results"), (without_the_keys_gradient, "other results")],
)
def test_a_kernel_that_fails_its_trial_gives_way_to_torchs(machine, caplog, function, cause):
    machine(10, [4], function)
    assert_attends_rightly(CPU, SCORINGS["window"])
    assert cause in caplog.text
    assert "Attention: FlashAttention 2" in caplog.text


def test_a_generator_can_run_the_trial_though_it_computes_no_gradients(machine):
    machine(9, [3])
    with torch.inference_mode():
        assert flash.best_kernel(flash.LayerKind(2, 1, 8, 8, False, False, False), CPU) is flash._flash_3


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("scoring", "size", "value_size"),
    [("plain", 128, 128), ("window", 64, 64), ("cap", 256, 256), ("sinks", 64, 64), ("plain", 192, 128)],
)
def test_the_kernel_that_this_gpu_gets_is_right(caplog, scoring, size, value_size):
    assert_attends_rightly(torch.device("cuda", 0), SCORINGS[scoring], size, value_size)
    assert "Attention:" in caplog.text
