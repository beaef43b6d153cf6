# A small vision-language model learns to count dots, in minutes, on a laptop's CPU. It needs Pillow.
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  vision:
    processor: {do_image_splitting: false}  # 64 tokens for a picture, where its 17 tiles would take 1,088

data:
  train: dots.jsonl           # `image` has the pictures; the question is always the same, so guessing gets 1 in 5
  holdout: 30

rewards:
  - use: last_number

rollout:
  group_size: 8
  max_new_tokens: 8
  max_staleness: 0
  truncated: penalize
  drop_flat_groups: false

learner:
  steps: 16
  groups_per_step: 6
  lr: 8e-6
  schedule: linear            # it learns in a few steps, and at a constant 2e-5 one seed in three forgets again

eval:
  samples: 4
