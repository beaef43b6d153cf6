"""Turns a checkpoint into a model folder, a layer at a time, so that a small machine can export a large model."""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from grpo.learner.policy import LearnerSettings, adapted, plain_tensor, type_to_load
from grpo.model.files import ALL_ROWS
from grpo.model.saving import save_model
from grpo.model.source import Source
from grpo.model.unloaded import UnloadedModel
from grpo.model.weights import WeightStream, skeleton_of
from grpo.storage.tensors import StoredMasters
from grpo.supervisor.process import release_freed_memory


def export_checkpoint(
    checkpoint: Path, source: Source, settings: LearnerSettings, dtype: torch.dtype, folder: Path
) -> None:
    """Writes what `Policy.export` would have. Trained weights come from the checkpoint, and others from the source."""
    start = UnloadedModel(source, type_to_load(settings, dtype))
    blueprint = start.blueprint(partial(adapted, settings=settings))
    names: dict[Tensor, str] = {parameter: name for name, parameter in blueprint.model.named_parameters()}
    masters = StoredMasters(checkpoint)

    def whole(tensor: Tensor) -> Tensor:
        if tensor not in names:  # a buffer
            return tensor
        if tensor.requires_grad:
            return masters.read(names[tensor], tensor.shape).to(dtype)
        return blueprint.read(names[tensor], ALL_ROWS).to(dtype)

    def read(wanted: list[str]) -> dict[str, Tensor]:
        release_freed_memory()  # else the allocator keeps several layers' worth
        return {name: plain_tensor(blueprint.model, name, whole) for name in wanted}

    save_model(WeightStream(skeleton_of(start.skeleton, dtype), read), source, folder, settings.system_prompt)
