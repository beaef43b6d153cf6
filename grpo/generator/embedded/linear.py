"""Copies the learner's weights into the generator's model, in the layout that its device reads fastest."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from grpo.model.weights import WeightStream

_USUAL_ROWS = 32
# The projections that every decoder calls as modules. Other layers may be read by their `weight`.
_OF_ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj"}
_OF_RECURRENT_LAYERS = {"in_proj", "in_proj_qkv", "in_proj_z", "in_proj_qkvz", "out_proj"}
_OF_MLPS = {"gate_proj", "up_proj", "down_proj", "w1", "w2", "w3", "input_linear", "output_linear"}
_PREPACKED = _OF_ATTENTION | _OF_RECURRENT_LAYERS | _OF_MLPS | {"lm_head"}


class _PrepackedLinear(torch.nn.Module):
    """Keeps its weight in oneDNN's layout. Repacking it in every call would cost a third of a small batch's time."""

    def __init__(self, like: torch.nn.Linear) -> None:
        super().__init__()
        self.take("weight", like.weight.detach())
        self._bias = None if like.bias is None else like.bias.detach().clone()

    def take(self, name: str, tensor: Tensor) -> None:
        if name == "weight":
            self._packed = torch.ops.mkldnn._reorder_linear_weight(tensor, _USUAL_ROWS)
        else:
            self._bias = tensor.clone()

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(inputs, self._packed, self._bias, "none", [], "")  # type: ignore[no-any-return]


def prepack(model: PreTrainedModel) -> None:
    """Prepacks a CPU model's usual projections."""
    if model.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return
    if model.dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return
    for name, module in list(model.named_modules()):
        if type(module) is torch.nn.Linear and name.rpartition(".")[2] in _PREPACKED:
            model.set_submodule(name, _PrepackedLinear(module))
    for parameter in model.parameters():  # any that is left in the mapped file keeps all of that in memory
        parameter.data = parameter.data.clone()


@torch.no_grad()
def copy_weights(weights: WeightStream, model: PreTrainedModel) -> None:
    for name, tensor in weights:
        path, _, leaf = name.rpartition(".")
        module = model.get_submodule(path)
        if isinstance(module, _PrepackedLinear):
            module.take(leaf, tensor)
        else:
            getattr(module, leaf).copy_(tensor)
