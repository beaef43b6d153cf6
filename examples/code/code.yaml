# Small Python functions, graded by their tests. What the model writes runs in the sandbox.
#
#   grpo train --config code
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: tasks.jsonl          # `tests` has each row's assertions
  holdout: 18

rewards:
  - use: python_tests
    per: episode              # a program that fails the call then costs one episode, and not its group

rollout:
  max_new_tokens: 32
  max_staleness: 0
  drop_flat_groups: false

learner:
  steps: 12
  groups_per_step: 4
  lr: 2e-5
  schedule: linear

eval:
  samples: 4
