model:
  name: /tmp/project/base
  dtype: float32
  lora: null
data:
  train: /tmp/project/train.jsonl
  subset: null
  split: null
  eval: {}
  holdout: null
  prompt: null
  answer: null
  system_prompt: null
  template: null
  deduplicate: false
  shuffle: true
  max_prompt_tokens: null
  use_chat_template: true
  chat_template_args: {}
rewards:
- use: /tmp/project/reward.py:low_ids
  name: low_ids
  weight: 1.0
  args: {}
  per: group
  timeout: 30.0
  on_timeout: null
  max_failure_share: 0.1
  workers: 1
environment: null
rollout:
  group_size: 2
  max_new_tokens: 4
  temperature: 1.0
  max_staleness: 0
  on_stale: wait
  drop_flat_groups: true
  max_dropped_groups: null
  truncated: keep
  truncated_reward: 0.0
generator:
  backend: transformers
  command:
  - vllm
  - serve
  args: []
  replicas: 1
  tensor_parallel: 1
  gpu_memory: null
  urls: []
  nodes: 0
  host: 127.0.0.1
  linger: 300.0
  weight_sync: auto
  max_retries: 5
  max_restarts: 3
learner:
  steps: 1
  groups_per_step: 2
  lr: 0.01
  warmup_steps: 0
  schedule: constant
  betas:
  - 0.9
  - 0.999
  weight_decay: 0.0
  max_grad_norm: 1.0
  loss: dapo
  clip_low: 0.2
  clip_high: 0.28
  advantage_scaling: std
  normalization: token
  importance_cap: null
  kl_coef: 0.0
  micro_batch_tokens: 4096
  activation_checkpointing: false
  compile: false
  sharding: hybrid
eval:
  every: null
  samples: 1
  temperature: null
  pass_reward: 1.0
  timeout: 3600.0
checkpoint:
  every: 50
  every_minutes: 30.0
  keep: 2
  keep_best: true
supervisor:
  stall_timeout: 900.0
  startup_timeout: 1800.0
  save_timeout: 900.0
service:
  host: 127.0.0.1
  port: 0
  tensorboard: false
  wandb: null
run:
  dir: /tmp/project/run
  seed: 0
  save_tokens: false
  time_limit: null
  allow_changes: []
  profile_step: null
