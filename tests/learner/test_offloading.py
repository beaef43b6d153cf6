"""Offloaded activations leave the device, and the gradient stays what it was."""

import weakref

import pytest
import torch

from grpo.learner.offloading import Offloading
from grpo.learner.policy import Root
from tests.learner.test_gradient import TEMPERATURE, assert_same_gradient, make_groups, make_learner
from tests.learner.test_sharding import with_lengths
from tests.support import families, naive, tiny

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"activation_checkpointing": True}),
        ("llama", {"activation_checkpointing": True, "compile": True}),
        ("deepseek_v2", {}),  # experts, and complex rotations
        ("llama4_text", {}),  # it takes the padded layout
        ("qwen3_next", {}),
    ],
)
def test_the_gradient_is_the_naive_one(tmp_path, device, family, settings):
    model = naive.load(families.save(tmp_path, family))
    groups = make_groups(model)
    learner = make_learner(tmp_path, device=device, offload_activations=True, **settings)
    with torch.compiler.set_stance(force_backend="aot_eager"):
        learner.backward(groups)
    naive.dapo_loss(model, groups, TEMPERATURE).backward()
    assert_same_gradient(learner, model, 2e-5 if device == "cpu" else 1e-3)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("offload", [False, True])
def test_a_layers_input_is_freed_before_the_backward_pass(tiny_model, offload, checkpointing):
    learner = make_learner(tiny_model, offload_activations=offload, activation_checkpointing=checkpointing)
    root = learner.policy.root
    inputs = []
    are_freed = []
    root.layers[1].register_forward_pre_hook(lambda _, given: inputs.append(weakref.ref(given[0].untyped_storage())))
    root.register_forward_hook(lambda *_: are_freed.append(inputs[-1]() is None))
    learner.backward(make_groups(naive.load(tiny_model)))
    assert are_freed == [offload]


@pytest.mark.parametrize("device", DEVICES)
def test_weights_stay_and_views_of_one_tensor_share_one_copy_with_their_strides(device):
    root = Root(tiny.model().to(device))
    weight = root.model.lm_head.weight
    fused = torch.randn(10, 200, device=device, requires_grad=True) + 1
    first, second = fused[:, :64], fused[:, 100:164]
    with Offloading(root).saving():
        products = root(lambda _: [(first @ weight.T).grad_fn, (second @ weight.T).grad_fn])
    returned = [product._saved_self for product in products]
    assert [tensor.stride() for tensor in returned] == [(200, 1)] * 2
    torch.testing.assert_close(returned, [first, second], rtol=0, atol=0)
    assert returned[0].untyped_storage() is returned[1].untyped_storage() is not fused.untyped_storage()
    assert products[0]._saved_mat2.data_ptr() == weight.data_ptr()


@pytest.mark.cuda
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_deep_model_needs_far_less_of_the_gpu(tmp_path, checkpointing):
    shape = {"num_hidden_layers": 64, "initializer_range": 0.02}
    groups = with_lengths(naive.load(tiny.save(tmp_path, **shape)), [500] * 16)
    settings = {"device": "cuda", "context": 512, "micro_batch_tokens": 8192, "activation_checkpointing": checkpointing}
    peaks = {}
    for offload in (False, True):
        learner = make_learner(tmp_path, offload_activations=offload, **settings)
        learner.backward(groups)  # which allocates the gradient, and the libraries' work space
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        learner.backward(groups)
        peaks[offload] = torch.cuda.max_memory_allocated() - before
    assert peaks[True] < 0.7 * peaks[False]
