# Sums and differences that reasoning-gym makes up. It needs `pip install reasoning-gym`, and no file or code.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: reasoning-gym:chain_sum
  args: {min_terms: 2, max_terms: 2, min_digits: 1, max_digits: 1}
  deduplicate: true           # there are only 200 such problems
  holdout: 40
  system_prompt: Be brief.

rewards: [reasoning_gym]

rollout:
  max_new_tokens: 12
  max_staleness: 0
  truncated: penalize         # a reply that does not end in time gets 0
  drop_flat_groups: false

learner:
  steps: 12
  groups_per_step: 4
  lr: 3e-5
  schedule: linear

eval:
  samples: 2
