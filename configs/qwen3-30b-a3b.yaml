# Qwen3-30B-A3B on competition maths, with episodes of 32,768 tokens, for 16 H100s.
# It has not run on a GPU. It fits by the plan's estimate, generators included, and this prints its launch command:
#
#   grpo check --config qwen3-30b-a3b --gpus 16xH100
model:
  name: Qwen/Qwen3-30B-A3B

data:
  train: BytedTsinghua-SIA/DAPO-Math-17k
  deduplicate: true           # the published file repeats its problems
  holdout: 256
  system_prompt: 'Put your final answer in \boxed{}.'
  max_prompt_tokens: 2048

rewards:
  - use: math_answer
    weight: 2
  - use: length_penalty
    args: {max_tokens: 30720, soft_tokens: 4096}

rollout:
  group_size: 8
  max_new_tokens: 30720

learner:
  steps: 500
  groups_per_step: 32
  loss: gspo                  # one ratio for each episode, which a change of one token's experts moves little
  lr: 1e-6
  warmup_steps: 20
  micro_batch_tokens: 32768   # the longest episode
  activation_checkpointing: true

eval: {every: 50, samples: 4, pass_reward: 1}
supervisor: {stall_timeout: 1h}
