"""Real models, tiny and random, with a tokenizer that has a token for each byte."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

BOS, EOS, END_OF_TURN, ASSISTANT = range(4)
VOCABULARY = 260
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{{ mood }}{% endif %}"
)
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,  # the smallest that vLLM serves
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": EOS,
    "tie_word_embeddings": True,
}


def tokenizer(template=TEMPLATE, adds_bos=True):
    specials = ["<s>", "</s>", "<|end|>", "<|assistant|>"]
    vocabulary = {token: index for index, token in enumerate(specials + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(specials)
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=template
    )


def model(kind="llama", seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **(SHAPE | changes))
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def save(folder, kind="llama", **changes):
    """Its own sampling defaults are near greedy, so that any use of them shows."""
    made = model(kind, **changes)
    made.generation_config = transformers.GenerationConfig(
        eos_token_id=[EOS, END_OF_TURN], do_sample=True, temperature=0.1, top_k=2, top_p=0.3, repetition_penalty=1.5
    )
    made.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder
