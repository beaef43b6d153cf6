model:
  name: /tmp/project/base
  chat_template: null
  dtype: float32
  lora:
    rank: 2
    alpha: 32
    targets: []
  vision: null
data:
  train: null
  subset: null
  split: null
  eval: {}
  holdout: null
  prompt: null
  answer: null
  images: null
  fetch_images: false
  system_prompt: null
  template: null
  deduplicate: false
  shuffle: true
  max_prompt_tokens: null
  use_chat_template: true
  chat_template_args: {}
  continue_final_message: null
  ignore_columns: []
rewards:
- use: /tmp/project/reward.py:low_ids
  name: low_ids
  weight: 1.0
  args: {}
  as_text: false
  per: group
  timeout: 30.0
  on_timeout: null
  max_failure_share: 0.1
  workers: null
environment: null
agent: null
tasks:
  one:
    data:
      train: /tmp/project/train.jsonl
      holdout: 2
  two:
    data:
      train: /tmp/project/train.jsonl
      template: 'Now: {prompt}'
warm_start:
  data: /tmp/project/demos.jsonl
  steps: 2
  batch_size: 1
  lr: null
teacher: null
rollout:
  group_size: 2
  max_new_tokens: 4
  temperature: 1.0
  max_staleness: 2
  on_stale: wait
  max_inflight: null
  drop_flat_groups: true
  max_dropped_groups: null
  truncated: keep
  truncated_reward: 0.0
  stop: []
  curriculum: true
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
  steps: 4
  epochs: null
  groups_per_step: 2
  updates_per_step: 1
  lr: 0.01
  warmup_steps: 0
  schedule: constant
  betas:
  - 0.9
  - 0.999
  weight_decay: 0.0
  max_grad_norm: 1.0
  max_rollbacks: 0
  loss: dapo
  clip_low: 0.2
  clip_high: 0.28
  advantage_scaling: std
  advantage: null
  normalization: token
  importance_cap: null
  importance_mask: null
  kl_coef: 0.0
  micro_batch_tokens: 4096
  activation_checkpointing: false
  offload_optimizer: false
  compile: false
  sharding: hybrid
eval:
  every: null
  patience: null
  samples: 1
  temperature: null
  top_p: 1.0
  top_k: null
  metric: null
  pass_reward: 1.0
  timeout: 3600.0
checkpoint:
  every: 2
  every_minutes: 30.0
  keep: 2
  keep_best: false
supervisor:
  stall_timeout: 900.0
  startup_timeout: 1800.0
  save_timeout: 900.0
service:
  host: 127.0.0.1
  port: 0
  tensorboard: false
  wandb: null
  webhook: null
run:
  dir: /tmp/project/run
  seed: 0
  save_tokens: false
  time_limit: null
  allow_changes: []
  fork: null
  profile_step: null
