"""Tiny random vision-language models with their real processors, pictures, and a naive way to score with them."""

import io
import json
from unittest import mock

import numpy as np
import PIL.Image
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from tests.support import families, naive, tiny

_SPECIALS = {
    "idefics3": ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    + [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)],
    "qwen": ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
    "gemma3": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
}
PLACEHOLDER = tiny.VOCABULARY
_TOWER = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_TOWER |= {"image_size": 32, "patch_size": 8, "initializer_range": 0.1}
_QWEN_TOWER = {"hidden_size": 64, "intermediate_size": 32, "depth": 2, "num_heads": 2, "out_hidden_size": 64}
_QWEN_TOWER |= {"patch_size": 8, "initializer_range": 0.1}
_QWEN_IDS = {"vision_start_token_id": 261, "vision_end_token_id": 262, "video_token_id": 263}
_QWEN_PIXELS = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 8}
_QWEN_PIXELS |= {"size": {"shortest_edge": 16 * 16, "longest_edge": 64 * 64}}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}
_QWEN_TOKEN = "<|vision_start|><|image_pad|><|vision_end|>"
_QWEN3 = _QWEN_IDS | {"vision_config": _QWEN_TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}}
# For each: the language model, the wrapper, the image processor, the processor, and what the template writes.
KINDS = {
    "idefics3": (  # SmolVLM
        {"model_type": "llama"},
        {"vision_config": _TOWER, "scale_factor": 2},
        {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 64}}
        | {"max_image_size": {"longest_edge": 32}},
        {"processor_class": "Idefics3Processor", "image_seq_len": 4},
        "<image>",
    ),
    "qwen2_5_vl": (
        {"model_type": "qwen2_5_vl_text", "rope_parameters": _ROPE},
        _QWEN_IDS | {"vision_config": _QWEN_TOWER | {"window_size": 32, "fullatt_block_indexes": [1]}},
        _QWEN_PIXELS,
        {"processor_class": "Qwen2_5_VLProcessor"},
        _QWEN_TOKEN,
    ),
    "qwen3_vl": (
        {"model_type": "qwen3_vl_text", "rope_parameters": _ROPE | {"mrope_interleaved": True}},  # only vLLM reads that
        _QWEN3,
        _QWEN_PIXELS,
        {"processor_class": "Qwen3VLProcessor"},
        _QWEN_TOKEN,
    ),
    "qwen3_5": (
        {"model_type": "qwen3_5_text"} | families.FAMILIES["qwen3_5"].text,
        _QWEN_IDS | {"vision_config": _QWEN_TOWER | {"num_position_embeddings": 16}},
        _QWEN_PIXELS,
        {"processor_class": "Qwen3VLProcessor"},
        _QWEN_TOKEN,
    ),
    "gemma3": (
        {"model_type": "gemma3_text"} | families.FAMILIES["gemma3"].text,
        {"vision_config": _TOWER | {"vision_use_head": False}, "mm_tokens_per_image": 4}
        | {"boi_token_index": 261, "eoi_token_index": 262},
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 32, "width": 32}},
        {"processor_class": "Gemma3Processor", "image_seq_length": 4},
        "<start_of_image>",
    ),
}
# Like SmolVLM's first, it takes only lists of parts.
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


@torch.no_grad()
def save(folder, kind, seed=0, template=_TEMPLATE):
    text, wrapper, of_images, of_processor, token = json.loads(json.dumps(KINDS[kind]))
    specials = _SPECIALS["qwen" if kind.startswith("qwen") else kind]
    (tokenizer := tiny.tokenizer(template.replace("IMAGE", token))).add_tokens(specials, special_tokens=True)
    tokenizer.add_tokens(["\n" * count for count in range(1, 5)] * (kind == "gemma3"))  # as the real one has
    tokenizer.save_pretrained(folder)
    if kind == "gemma3":
        names = dict(zip(("image_token", "boi_token", "eoi_token"), specials, strict=True))
        transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=names).save_pretrained(folder)
    torch.manual_seed(seed)
    wrapper |= {"text_config": tiny.SHAPE | text | {"vocab_size": len(tokenizer)}, "tie_word_embeddings": True}
    wrapper["image_token_index" if kind == "gemma3" else "image_token_id"] = PLACEHOLDER
    config = transformers.AutoConfig.for_model(kind, **wrapper, pad_token_id=tiny.EOS)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point() and tensor.min() == tensor.max():
            tensor += 0.1 * torch.randn_like(tensor)
    model.save_pretrained(folder)
    if kind == "gemma3":  # under the published model's names, which vLLM expects
        tensors = load_file(file := folder / "model.safetensors")
        renamed = {name.replace("vision_tower.", "vision_tower.vision_model."): t for name, t in tensors.items()}
        save_file(renamed, file, {"format": "pt"})
    (folder / "preprocessor_config.json").write_text(json.dumps(of_images | of_processor))
    (folder / "processor_config.json").write_text(json.dumps(of_processor))
    return folder


def picture(seed, size=(48, 32)):
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return PIL.Image.fromarray(blocks).resize(size, PIL.Image.Resampling.NEAREST)


def as_bytes(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


class Naive:
    """Gives transformers' own processor and model one whole conversation at a time, with its pixels."""

    def __init__(self, folder):
        self.model = naive.load(folder)
        settings = json.loads((folder / "processor_config.json").read_text())
        of_images = Idefics3ImageProcessorPil if self.model.config.model_type == "idefics3" else AutoImageProcessor
        parts = of_images.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)
        # Qwen's would insist on a video processor, and that on torchvision.
        with mock.patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"):
            self.processor = getattr(transformers, settings.pop("processor_class"))(*parts, **settings)

    def text(self, pieces):
        """Takes the texts and pictures of one user's message."""
        parts = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in pieces]
        chat = [{"role": "user", "content": parts}]
        return self.processor.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)

    def inputs(self, pieces):
        images = [pictures] if (pictures := [p for p in pieces if not isinstance(p, str)]) else None
        return self.processor(text=[self.text(pieces)], images=images, add_special_tokens=False, return_tensors="pt")

    def logprobs(self, pieces, completion):
        inputs, more = self.inputs(pieces), torch.tensor([completion])
        prompt = inputs.pop("input_ids")
        # The model would take a placeholder that it has sampled for an image's, so images get a token that is unused.
        spare = self.model.config.image_token_id = min({*range(4, 260)} - {*prompt[0].tolist(), *completion})
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[name] = torch.cat([inputs[name], 0 * more], 1)
        inputs.pop("attention_mask")
        ids = torch.cat([prompt.masked_fill(prompt == PLACEHOLDER, spare), more], 1)
        logits = self.model(ids, **inputs, use_cache=False).logits[0, prompt.shape[1] - 1 : -1]
        return logits.log_softmax(-1)[range(len(completion)), completion]
