# Two tasks in one run, each with its own problems and reward.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

tasks:
  opposites:
    data: {train: opposites.csv, template: "What is the opposite of {word}?", holdout: 12}
    rewards: ["tasks.py:last_word"]
  sums:
    data: {holdout: 12}
    environment: {use: "tasks.py:Sums", max_turns: 1, max_tokens: 64}

rollout:                      # for both
  max_new_tokens: 16
  max_staleness: 0
  truncated: penalize
  drop_flat_groups: false

learner:
  steps: 16
  groups_per_step: 4          # the weights are equal, so each task has two
  lr: 2e-5
  schedule: linear

eval:
  samples: 4
