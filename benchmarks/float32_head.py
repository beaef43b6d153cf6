"""Measures what a float32 output layer changes in a bfloat16 model, and what share of the work it is.

The model samples with a KV cache, as a generator does, and then scores the same tokens in one pass, as the learner
does. The hidden states of both go through the output layer in bfloat16 and in float32.
"""

import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["Why is the sky blue?", "Write a story about a fox.", "What is 17 times 23? Explain.", "Describe a bicycle."]
SAMPLES, TOKENS = 2, 64


def logprobs(hidden, weight, tokens, dtype):
    logits = torch.nn.functional.linear(hidden.to(dtype), weight.to(dtype)).float()
    return logits.log_softmax(-1).gather(-1, tokens[..., None]).flatten()


@torch.inference_mode()
def main():
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    exact = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    weight, found = model.lm_head.weight, {}
    sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "eos_token_id": None}
    for prompt in PROMPTS:
        chats = [[{"role": "user", "content": prompt}]] * SAMPLES
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_tensors="pt")
        output = model.generate(
            **inputs, **sampling, max_new_tokens=TOKENS, output_hidden_states=True, return_dict_in_generate=True
        )
        tokens = output.sequences[:, -TOKENS:]
        states = {
            "generator": torch.stack([layers[-1][:, -1] for layers in output.hidden_states], 1),
            "learner": model.model(output.sequences[:, :-1])[0][:, -TOKENS:],
            "exact": exact.model(output.sequences[:, :-1])[0][:, -TOKENS:],
        }
        for side, hidden in states.items():
            for dtype in (torch.bfloat16, torch.float32):
                found.setdefault((side, dtype), []).append(logprobs(hidden, weight, tokens, dtype))
    found = {key: torch.cat(values) for key, values in found.items()}
    for dtype in (torch.bfloat16, torch.float32):
        gap = (found["generator", dtype] - found["learner", dtype]).abs()
        error = (found["learner", dtype] - found["exact", torch.float32]).abs()
        print(
            f"head in {dtype}: gap {gap.mean():.4f}, 99th percentile {gap.quantile(0.99):.3f}; "
            f"the learner is {error.mean():.4f} from a float32 model"
        )
    print(f"The output layer is {weight.numel() / model.num_parameters():.0%} of the weights that a token passes.")


if __name__ == "__main__":
    main()
