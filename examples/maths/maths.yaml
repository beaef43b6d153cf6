# Word problems from a CSV file, graded by a built-in reward, with a small bonus of our own.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: problems.csv
  template: "{prompt} Answer in one sentence."
  holdout: 24

rewards:
  - use: last_number
  - {use: "brevity.py:brevity", weight: 0.1}

rollout:
  max_new_tokens: 20
  max_staleness: 0
  truncated: penalize         # a reply that does not end in time gets 0
  drop_flat_groups: false

learner:
  steps: 20
  groups_per_step: 4
  lr: 2e-5
  schedule: linear

eval:
  samples: 4
  metric: last_number         # the score leaves out the bonus
