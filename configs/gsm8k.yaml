# Grade-school maths on one GPU, through vLLM where it is installed.
#
# The data is GSM8K (Cobbe et al., 2021), from the Hugging Face Hub. With files of your own:
#
#   grpo train --config gsm8k data.train=train.jsonl data.eval=test.jsonl
model:
  name: Qwen/Qwen2.5-0.5B-Instruct

data:
  train: openai/gsm8k         # `question` is the prompt; the gold value is what follows #### in `answer`
  subset: main
  eval:
    test: {path: openai/gsm8k, subset: main, split: test}
  max_prompt_tokens: 384      # longer questions are skipped and counted, never cut

rewards:
  - use: math_answer          # 1 when math-verify finds the final answer equal to the gold value

rollout:
  group_size: 8
  max_new_tokens: 384
  max_staleness: 2            # generation runs two steps ahead of the learner
  drop_flat_groups: false     # they cost the learner nothing, and a weak model would search long for others
  truncated: mask             # a reply that was cut counts in its group's baseline, but gets no loss

learner:
  steps: 300
  groups_per_step: 8
  lr: 1e-6
  warmup_steps: 10
