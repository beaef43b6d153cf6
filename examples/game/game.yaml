# A game of several turns. The class makes its own problems, so there is no data.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  holdout: 24                 # fixed seeds to evaluate on

environment:
  use: guess.py:Guess
  args: {highest: 5}
  max_turns: 3
  max_tokens: 96              # of the turns and the hints between them

rollout:
  max_new_tokens: 12          # in each turn
  max_staleness: 0
  truncated: penalize         # else a turn that is cut would be a way around the cost of a bad one
  truncated_reward: -0.5
  drop_flat_groups: false

learner:
  steps: 16
  groups_per_step: 4
  lr: 2e-5
  schedule: linear

eval:
  samples: 4
