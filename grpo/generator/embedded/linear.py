"""Copies the learner's weights into the generator's model, in the layout that its device reads fastest."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

_USUAL_ROWS = 32


class _PrepackedLinear(torch.nn.Module):
    """oneDNN otherwise repacks the weight in every call, which costs a third of a small batch's time."""

    def __init__(self, like: torch.nn.Linear) -> None:
        super().__init__()
        self.take(like)

    def take(self, linear: torch.nn.Linear) -> None:
        self._packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), _USUAL_ROWS)
        self._bias = None if linear.bias is None else linear.bias.detach().clone()

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(inputs, self._packed, self._bias, "none", [], "")  # type: ignore[no-any-return]


def prepack(model: PreTrainedModel) -> None:
    """Only the projections that every decoder calls as modules: others are read by their `weight`."""
    if model.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return
    if model.dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return
    usual = {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "lm_head"}
    for name, module in list(model.named_modules()):
        if type(module) is torch.nn.Linear and name.rpartition(".")[2] in usual:
            model.set_submodule(name, _PrepackedLinear(module))
    for parameter in model.parameters():  # any that is left in the mapped file keeps all of that in memory
        parameter.data = parameter.data.clone()


@torch.no_grad()
def copy_weights(source: PreTrainedModel, target: PreTrainedModel) -> None:
    theirs = dict(source.named_parameters(remove_duplicate=False))
    for name, parameter in target.named_parameters():
        parameter.copy_(theirs[name])
    for name, module in target.named_modules():
        if isinstance(module, _PrepackedLinear):
            module.take(source.get_submodule(name))  # type: ignore[arg-type]
