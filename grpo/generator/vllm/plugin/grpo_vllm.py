"""Loads inside vLLM's workers, through --worker-extension-cls. It needs only vLLM and torch."""

import contextlib
import hashlib
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

NamedTensors = Iterable[tuple[str, torch.Tensor]]


class Checksum:
    """Of named tensors, in any order. Sums of 64-bit words run at memory speed, which a hash would not."""

    def __init__(self) -> None:
        self._sums: list[str] = []

    def add(self, name: str, tensor: torch.Tensor) -> None:
        data = tensor.reshape(-1).view(torch.uint8)
        if len(data) % 8 or data.storage_offset() % 8:
            data = torch.cat([data, data.new_zeros(-len(data) % 8)])
        self._sums.append(f"{name} {tuple(tensor.shape)} {data.view(torch.int64).sum().item()}")

    def passing(self, tensors: NamedTensors) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in tensors:
            self.add(name, tensor)
            yield name, tensor

    def __str__(self) -> str:
        return hashlib.sha256("\n".join(sorted(self._sums)).encode()).hexdigest()[:32]


class Worker:
    """vLLM mixes these methods into its worker, and /collective_rpc calls them."""

    def grpo_describe(self: Any) -> dict[str, Any]:
        config = self.model_config
        return {
            "dtype": str(config.dtype).removeprefix("torch."),
            "logprobs_mode": config.logprobs_mode,
            "context": config.max_model_len,
            "vocabulary": config.get_vocab_size(),
        }

    def grpo_load(self: Any, folder: str) -> dict[str, Any]:
        """Reports the checksum of what the model took in, or an error. Raising would kill the engine."""
        with contextlib.ExitStack() as stack:
            try:
                # Held open, since a run that ends removes them, and the server may outlive it.
                files = [stack.enter_context(path.open("rb")) for path in Path(folder).glob("*.safetensors")]
            except OSError as error:
                return {"error": f"it can't read the weights: {error}"}
            if not files:
                return {"error": f"it finds no weights in {folder}, a folder that it must share with the run"}
            return _reload(self, [f"/proc/self/fd/{file.fileno()}" for file in files])


def _reload(worker: Any, files: list[str]) -> dict[str, Any]:
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
    from vllm.model_executor.model_loader.reload import finalize_layerwise_reload
    from vllm.model_executor.model_loader.weight_utils import safetensors_weights_iterator

    model, checksum = worker.get_model(), Checksum()
    unloaded = {name for name, _ in model.named_parameters()}
    load_weights = model.load_weights

    def load_and_note(tensors: NamedTensors) -> Any:
        loaded = load_weights(tensors)
        unloaded.difference_update(set(unloaded) if loaded is None else loaded)
        return loaded

    model.load_weights = load_and_note  # of a weight that it missed, `reload_weights` only warns
    try:
        worker.reload_weights(weights_iterator=checksum.passing(safetensors_weights_iterator(files, False)))
    except Exception as error:  # noqa: BLE001 (reported to the run)
        traceback.print_exc()
        finalize_layerwise_reload(model, worker.model_config)  # else its layers stay without storage
        return {"error": f"loading raised {type(error).__name__}: {str(error)[:300]}"}
    finally:
        del model.load_weights
    # On a CPU, an output layer that is tied to the embeddings keeps a packed copy of the old ones.
    for layer in model.modules():
        if isinstance(layer, VocabParallelEmbedding) and hasattr(layer, "cpu_linear"):
            layer.quant_method.process_weights_after_loading(layer)
    if unloaded and worker.model_config.quantization is None:
        return {"error": f"{len(unloaded)} of its weights got no new value, such as {min(unloaded)}"}
    return {"checksum": str(checksum)}
