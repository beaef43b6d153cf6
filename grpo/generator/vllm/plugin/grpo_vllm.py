"""Loads inside vLLM's workers, through --worker-extension-cls. It needs only what vLLM installs.

Its methods report errors where they can, since raising one leaves the other workers' replies unread.
"""

import contextlib
import importlib.metadata
import itertools
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors.torch import load_file
from vllm.config import set_current_vllm_config
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload
from vllm.model_executor.model_loader.weight_utils import safetensors_weights_iterator

if TYPE_CHECKING:
    from grpo.generator.vllm.plugin import grpo_experts, grpo_poison, grpo_repairs, grpo_wire
else:
    import grpo_experts
    import grpo_poison
    import grpo_repairs
    import grpo_wire

Report = dict[str, Any]


class Worker:
    """Adds methods to vLLM's worker, which the run calls through /collective_rpc."""

    def grpo_describe(self: Any) -> Report:
        """Reports this worker's settings. The run tells by the keys whether this extension matches its own."""
        config = self.model_config
        grammars = self.vllm_config.structured_outputs_config
        llguidance = next(iter(importlib.metadata.distributions(name="llguidance")), None)
        return {
            "dtype": str(config.dtype).removeprefix("torch."),
            "logprobs_mode": config.logprobs_mode,
            "context": config.max_model_len,
            "vocabulary": config.get_vocab_size(),
            "gpu": grpo_wire.gpu_of(self.device),
            "broadcast": isinstance(self.weight_transfer_engine, Engine),
            "quantization": config.quantization,
            "kv_cache_dtype": self.cache_config.cache_dtype,
            "max_logprobs": config.max_logprobs,
            "has_tokenizer": not config.skip_tokenizer_init,
            "grammar_backend": grammars.backend,
            "leaves_reasoning_free": bool(grammars.reasoning_parser) and not grammars.enable_in_reasoning,
            "llguidance": llguidance and llguidance.version,
        }

    def grpo_load(self: Any, folder: str, checksum: str) -> Report:
        """Loads the folder's files, and reports the checksum of what the model took in."""
        report: Report = self._grpo_load_files(folder)
        # A data-parallel server answers with its first engine's reports. Of the others, only an exception gets out.
        engine = self.parallel_config.data_parallel_index
        cause = grpo_wire.fault_in(report, checksum)
        if engine and cause:
            raise RuntimeError(f"{grpo_wire.OTHER_ENGINE} {engine}, {cause}")
        return report

    def _grpo_load_files(self: Any, folder: str) -> Report:
        adapter_file = Path(folder, grpo_wire.ADAPTER_FILE)
        with contextlib.ExitStack() as stack:
            try:
                # The files are held open, since a run that ends removes them, and the server may outlive the run.
                files = [stack.enter_context(path.open("rb")) for path in sorted(Path(folder).glob("*.safetensors"))]
                adapter = load_file(adapter_file) if adapter_file.exists() else {}
            except OSError as error:
                return {"error": f"it can't read the weights: {error}"}
            if not files:
                return {"error": f"it finds no weights in {folder}, a folder that it must share with the run"}
            tensors = safetensors_weights_iterator([f"/proc/self/fd/{file.fileno()}" for file in files], False)
            tensors = itertools.chain(adapter.items(), tensors)
            with set_current_vllm_config(self.vllm_config):
                return _reload(self.get_model(), self.model_config, tensors, self.device)

    def grpo_join(self: Any, rendezvous: dict[str, Any]) -> Report:
        """Joins the learner's broadcast group. The given rank is that of this server's first worker."""
        try:
            self.init_weight_transfer_engine(rendezvous | {"rank": rendezvous["rank"] + self.rank})
        except grpo_wire.Interrupted as error:
            return {"interrupted": str(error)}
        return {}

    def grpo_receive(self: Any) -> Report:
        """Receives a whole update in one call. One that a learner's death left open would later kill the engine."""
        self.start_weight_update()
        self.update_weights({})
        self.finish_weight_update()
        return dict(self.weight_transfer_engine.report)


class Engine(WeightTransferEngine):  # type: ignore[misc]
    """Receives grpo's broadcasts. vLLM's own engines need NCCL, and wait for a dead member for ever."""

    init_info_cls = grpo_wire.Rendezvous
    update_info_cls = dict
    report: Report
    _group: grpo_wire.Group | None = None

    def init_transfer_engine(self, rendezvous: grpo_wire.Rendezvous) -> None:
        self.shutdown()
        self._group = grpo_wire.Group(rendezvous, self.device)
        self._group.join()

    def start_weight_update(self) -> None:
        self.report = {"interrupted": "it is in no group"}

    def receive_weights(self, _: object) -> None:
        if self._group:
            with contextlib.closing(self._group.receive()) as tensors:
                self.report = _reload(self.model, self.model_config, tensors, self.device)

    def finish_weight_update(self) -> None:
        if "checksum" not in self.report:  # so that no other member waits for this one
            self.shutdown()

    def shutdown(self) -> None:
        if self._group:
            self._group.close()
        self._group = None


WeightTransferEngineFactory.register_engine("grpo", Engine)
grpo_repairs.before_building()


def _reload(model: Any, config: Any, tensors: grpo_wire.NamedTensors, device: Any) -> Report:
    """Loads the tensors into the model, and reports their checksum or what went wrong."""
    checksum = grpo_wire.Checksum()
    poison = grpo_poison.Poison(model)
    grpo_repairs.before_reloading(model, config)
    merged = grpo_wire.merging(checksum.passing(tensors), device)
    for_the_model = grpo_repairs.as_reloadable(grpo_experts.loading_stacks(model, merged), config)
    try:
        with poison.applied():
            initialize_layerwise_reload(model)
            try:
                model.load_weights(for_the_model)
            finally:
                finalize_layerwise_reload(model, config)  # else its layers stay without storage
    except grpo_wire.Interrupted as error:
        return {"interrupted": str(error)}
    except Exception as error:  # noqa: BLE001 (reported to the run)
        traceback.print_exc()
        return {"error": f"loading raised {type(error).__name__}: {str(error)[:300]}"}
    grpo_repairs.after_reloading(model)
    if left := poison.left(checksum.names):
        more = f" and {len(left) - 3} more of its weights" if len(left) > 3 else ""
        return {"error": f"{', '.join(left[:3])}{more} got no new value, or only in part"}
    return {"checksum": str(checksum), "moved": poison.moved()[:3]}
