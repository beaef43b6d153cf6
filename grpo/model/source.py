"""Opens the model that a run starts from: its config, its tokenizer and its weights."""

import contextlib
import copy
import json
import logging
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from grpo.config import ModelConfig, VisionConfig
from grpo.errors import InputError, shorten
from grpo.model import adapters
from grpo.model.chat_template import accept_plain_text, use_template_file, with_end_of_turn
from grpo.model.shape import longrope_threshold
from grpo.model.vision import Vision, has_tower

log = logging.getLogger(__name__)
# transformers says this of SmolVLM, by the vocabulary of a default config. No run uses a config's padding token.
logging.getLogger("transformers.configuration_utils").addFilter(lambda r: "pad_token_id must be" not in r.getMessage())

_PROCESSORS_TEMPLATE = "chat_template.json"
# What a multimodal model's processor reads, beside the tokenizer's files.
_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    _PROCESSORS_TEMPLATE,
)
_CHECK_THE_NAME = "Check the name, the network, and HF_TOKEN for a gated model"


@dataclass(frozen=True)
class Source:
    """Describes the model that a run starts from, and loads its weights when they are wanted."""

    name: str  # of the model whose weights are loaded, which for an adapter is its base
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    stop_ids: frozenset[int]
    folder: Path  # its own, or that in the Hub's cache
    config_file: bytes  # an export is written from it, and the folder may be gone by then
    vision: Vision
    adapter: str | None = None  # merged into the weights as they are loaded
    template_file: str | None = None
    head_dtype: str = "auto"  # the setting model.head_dtype
    embeddings: adapters.Embeddings = adapters.Embeddings()  # noqa: RUF009 (frozen)

    @classmethod
    def of(cls, model: ModelConfig) -> "Source":
        return replace(cls.open(model.name, model.chat_template, model.vision), head_dtype=model.head_dtype)

    @classmethod
    def open(cls, name: str, chat_template: str | None = None, vision: VisionConfig | None = None) -> "Source":
        """Reads the config and the tokenizer, but not the weights."""
        transformers.logging.disable_progress_bar()
        with _as_input_error(name):
            name, adapter = _base_and_adapter(name)
            tokenizer_from = adapter if adapter and _fetch(adapter, "tokenizer_config.json") else name
        with _as_input_error(f"{name}, the base of the adapter {adapter}" if adapter else name):
            config = transformers.AutoConfig.from_pretrained(name)
            tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_from)
            folder = _folder_of(name)
            config_file = (folder / "config.json").read_bytes()
            eos_ids = _eos_ids(name, config, tokenizer)
            if _is_wrapper(config):
                _fetch_processor_files(name, folder, tokenizer)
        _check_trainable(name, config)
        if not tokenizer.encode("a", add_special_tokens=False):
            raise InputError(f"model.name: {name} has no tokenizer. Save the model's tokenizer beside it.")
        if chat_template:
            use_template_file(tokenizer, Path(chat_template))
        elif _is_wrapper(config):
            accept_plain_text(tokenizer)
        stop_ids = with_end_of_turn(tokenizer, frozenset(eos_ids))
        sight = Vision(name, config, tokenizer, vision)
        source = cls(name, config, tokenizer, stop_ids, folder, config_file, sight, adapter, chat_template)
        return source._with_embeddings_of(adapter) if adapter else source

    @classmethod
    def without_tokenizer(cls, name: str, vision: VisionConfig | None = None) -> "Source":
        """Reads only the config, which is enough for the model's shape and its skeleton. The tokenizer is empty."""
        with _as_input_error(name, f"{_CHECK_THE_NAME}. For a plan, a folder with only its config.json is enough"):
            name, _ = _base_and_adapter(name)
            config = transformers.AutoConfig.from_pretrained(name)
        _check_trainable(name, config)
        tokenizer = PreTrainedTokenizerBase()
        return cls(name, config, tokenizer, frozenset(), Path(name), b"", Vision(name, config, tokenizer, vision))

    def _with_embeddings_of(self, adapter: str) -> "Source":
        """Makes the config that of the merged model, whose embeddings may differ from the base's."""
        with _as_input_error(adapter):
            embeddings = adapters.embeddings_of(adapter, self.skeleton(torch.float32), len(self.tokenizer))
        text_config = self.config.get_text_config()
        if embeddings.rows:
            text_config.vocab_size = embeddings.rows
        if embeddings.unties:
            for config in (self.config, text_config):
                config.tie_word_embeddings = False
        return replace(self, embeddings=embeddings)

    @property
    def config_changes(self) -> dict[str, Any]:
        """Returns how the config differs from the file in the folder of `name`, nested as that is."""
        untied = {"tie_word_embeddings": False} if self.embeddings.unties else {}
        of_the_text = untied | ({"vocab_size": self.embeddings.rows} if self.embeddings.rows else {})
        if of_the_text and _is_wrapper(self.config):
            return untied | {"text_config": of_the_text}
        return of_the_text

    @property
    def vocabulary(self) -> int:
        """Returns the rows of the embeddings, which may be more than the tokenizer has tokens."""
        return int(self.config.get_text_config().vocab_size)

    def expect_images(self) -> None:
        """Loads the processor, and takes its chat template if the tokenizer's is for text alone."""
        self.vision.is_expected = True
        theirs = self.vision.processor.chat_template
        if isinstance(theirs, str) and not self.template_file and "image" not in str(self.tokenizer.chat_template):
            self.tokenizer.chat_template = theirs
            accept_plain_text(self.tokenizer)

    def open_teacher(self, name: str) -> "Source":
        """Opens a model that scores this one's samples. It prepares images as this one does, and is never trained."""
        teacher = Source.open(name, vision=self.vision.settings.model_copy(update={"train": False}))
        teacher.vision.is_expected = False
        if self.vision.is_expected:
            teacher.expect_images()
        return teacher

    def run_by_all_ranks(self, model: PreTrainedModel) -> torch.nn.Module:
        """Returns the part of the model that ranks run in step. They have different images, so that is no tower."""
        return language_model(model) if self.vision.is_expected else model

    def save_processor(self, folder: Path) -> None:
        """Writes the files of a multimodal model's processor, with the run's changes."""
        for name in _PROCESSOR_FILES:
            if (self.folder / name).exists():
                shutil.copyfile(self.folder / name, folder / name)
        self.vision.save_changes(folder)

    @property
    def context(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    def check_context(self, context: int) -> None:
        """Refuses sequences in which a token's log-probability would depend on how long the sequence becomes."""
        threshold = longrope_threshold(self.config)
        if threshold and context > threshold:
            raise InputError(
                f"model.name: {self.name} uses LongRoPE, which encodes every position differently once a sequence "
                f"passes {threshold:,} tokens, so the generator and the learner would disagree. A prompt and its "
                f"completion may reach {context:,} tokens here. Set data.max_prompt_tokens and rollout.max_new_tokens "
                f"(or environment.max_tokens, or agent.max_context) so that they add up to {threshold:,} at most."
            )

    def load(self, dtype: torch.dtype) -> PreTrainedModel:
        """Returns the model on the CPU. Dropout is off, as the learner must see the distribution that was sampled."""
        return self.finish_loading(self.load_base(dtype))

    def finish_loading(self, base: PreTrainedModel) -> PreTrainedModel:
        """Turns what `load_base` gives into the starting model."""
        model = self.resized(base)
        if self.adapter:
            with _as_input_error(self.adapter, f"Check that it was trained on {self.name}"):
                model = adapters.merged(model, self.adapter, self.embeddings)
        return self._frozen_as_set(model.eval())

    def load_base(self, dtype: torch.dtype, device: str | None = None) -> PreTrainedModel:
        """Returns the model without its adapter. For the meta device, the files are fetched and checked, not read."""
        with _as_input_error(self.name):
            model, loading_info = self._auto_class.from_pretrained(
                self.name, dtype=dtype, device_map=device, attn_implementation=self._attention, output_loading_info=True
            )
        if missing := sorted(loading_info["missing_keys"]):
            raise InputError(
                f"model.name: {self.name} lacks {len(missing)} of its weights, such as {missing[0]}, which "
                "would start out random. Name a whole causal language model."
            )
        self._mend_generation_config(model)
        return cast(PreTrainedModel, model)

    def resized(self, base: PreTrainedModel) -> PreTrainedModel:
        """Makes room in the base for the tokens that its adapter adds."""
        if self.embeddings.rows:
            adapters.resize(base, self.embeddings.rows)
        return base

    def folder_here(self) -> Path:
        """Returns the folder of the model's files on this machine, whose cache of the Hub may not be rank 0's."""
        with _as_input_error(self.name):
            return _folder_of(self.name)

    def skeleton(self, dtype: torch.dtype) -> PreTrainedModel:
        """Returns the model on the meta device, where its weights take no memory."""
        with torch.device("meta"):
            model = self._auto_class.from_config(
                copy.deepcopy(self.config), dtype=dtype, attn_implementation=self._attention
            )
        return self._frozen_as_set(model.eval())

    def _mend_generation_config(self, model: Any) -> None:
        """Prepares the model's sampling defaults for being saved. The run itself never uses them."""
        try:
            model.generation_config.validate(strict=True)  # `save_pretrained` refuses inconsistent ones
        except ValueError:
            log.debug("Leaving out the model's sampling defaults.", exc_info=True)
            model.generation_config = transformers.GenerationConfig(eos_token_id=sorted(self.stop_ids))
        named = _as_ids(model.generation_config.eos_token_id)
        if unnamed := sorted(self.stop_ids.difference(named)):  # the trained model must stop where it did in training
            model.generation_config.eos_token_id = named + unnamed

    def _frozen_as_set(self, model: PreTrainedModel) -> PreTrainedModel:
        for parameter in tower_parameters(model):
            parameter.requires_grad = self.vision.settings.train
        return model

    @property
    def _auto_class(self) -> Any:
        is_causal = _model_class(self.config) is transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(self.config), None)
        return transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText

    @property
    def _attention(self) -> str | None:
        """Chooses plain attention where transformers' fast one would silently leave out a cap on the scores."""
        return "eager" if getattr(self.config.get_text_config(), "attn_logit_softcapping", None) else None


def takes_images(name: str) -> bool:
    with _as_input_error(name):
        base, _ = _base_and_adapter(name)
        return has_tower(transformers.AutoConfig.from_pretrained(base))


def _folder_of(name: str) -> Path:
    return Path(_fetch(name, "config.json") or name).parent.absolute()


def _base_and_adapter(name: str) -> tuple[str, str | None]:
    if adapter_config := _fetch(name, adapters.CONFIG_FILE):
        return adapters.base_of(Path(adapter_config)), name
    return name, None


def _eos_ids(name: str, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Returns the end-of-sequence tokens that the tokenizer, the config and the generation config name."""
    ids = _as_ids(tokenizer.eos_token_id)
    ids += _as_ids(getattr(config.get_text_config(), "eos_token_id", None))
    if _fetch(name, "generation_config.json"):
        ids += _as_ids(transformers.GenerationConfig.from_pretrained(name).eos_token_id)
    return [token for token in ids if token is not None]


def _as_ids(eos_token_id: Any) -> list[int]:
    """Reads a setting that may be one token, several or None."""
    if isinstance(eos_token_id, list | tuple):
        return list(eos_token_id)
    return [] if eos_token_id is None else [eos_token_id]


def _fetch_processor_files(name: str, folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    """Gets them into the folder, for saving later. A tokenizer with no chat template takes the processor's."""
    fetched = [file for file in _PROCESSOR_FILES if _fetch(name, file)]
    if _PROCESSORS_TEMPLATE in fetched and not tokenizer.chat_template:
        tokenizer.chat_template = json.loads((folder / _PROCESSORS_TEMPLATE).read_bytes())["chat_template"]


def _check_trainable(name: str, config: PreTrainedConfig) -> None:
    if config.is_encoder_decoder or not _model_class(config):
        raise InputError(f"model.name: {name} is a {config.model_type} model. Name a causal language model.")
    if getattr(config, "quantization_config", None):
        raise InputError(
            f"model.name: {name} is quantized, and can't be trained. "
            "Name its original, or else a copy that has been dequantized to bfloat16."
        )


def language_model(model: PreTrainedModel) -> torch.nn.Module:
    """Returns the part of the model that text passes through, which leaves out a vision or audio tower."""
    if not _is_wrapper(model.config):
        return model
    return torch.nn.ModuleList([model.get_decoder(), model.get_output_embeddings()])


def tower_parameters(model: PreTrainedModel) -> list[torch.nn.Parameter]:
    of_text = set(language_model(model).parameters())
    return [parameter for parameter in model.parameters() if parameter not in of_text]


def _is_wrapper(config: PreTrainedConfig) -> bool:
    """Says whether the model holds its language model as one of several parts, as a multimodal model does."""
    return config.get_text_config() is not config


def _model_class(config: PreTrainedConfig) -> Any:
    """Returns the class that holds all of the model's weights, or None if it is no language model."""
    causal: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if causal and causal.__name__ in (config.architectures or []):
        return causal
    return transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), causal)


def _fetch(name: str, file: str) -> str | None:
    """Returns the path of one of the model's files, downloaded if need be, or None if it has no such file."""
    return transformers.utils.hub.cached_file(name, file, _raise_exceptions_for_missing_entries=False)


@contextlib.contextmanager
def _as_input_error(name: str, cure: str = _CHECK_THE_NAME) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub, the parsers and safetensors each have errors of their own
        cause = shorten(" ".join(str(error).split()), 400)
        raise InputError(f"model.name: can't load {name}. {cure}. {type(error).__name__}: {cause}") from error
