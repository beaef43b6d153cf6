# DAPO (Yu et al., 2025) for an 8B model, on two nodes of eight 80 GB GPUs: one trains, and one generates.
# It has never been run. docs/reference/benchmarks.md works out its memory and its time to sync.
#
#   sbatch --nodes=2 --gpus-per-node=8 launch/multi-node.sbatch dapo-8b
model:
  name: Qwen/Qwen3-8B-Base

data:
  train: BytedTsinghua-SIA/DAPO-Math-17k
  deduplicate: true           # the published file repeats its problems
  holdout: 256
  system_prompt: 'Put your final answer in \boxed{}.'
  max_prompt_tokens: 2048

rewards:
  - use: math_answer
    weight: 2                 # the paper's 1 and -1, less a constant
  - use: length_penalty
    args: {max_tokens: 16384, soft_tokens: 4096}

rollout:
  group_size: 16
  max_new_tokens: 16384
  max_staleness: 2
  drop_flat_groups: true      # the paper's dynamic sampling

generator:
  nodes: 1
  replicas: 8                 # on that node, a GPU each

learner:
  steps: 3000
  groups_per_step: 32         # the paper's mini-batch
  loss: dapo
  lr: 1e-6
  warmup_steps: 20
  weight_decay: 0.1
  micro_batch_tokens: 18432   # the longest episode
  activation_checkpointing: true

eval: {every: 50, samples: 4, pass_reward: 1}
supervisor: {stall_timeout: 1h}
