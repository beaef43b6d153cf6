# A game of several turns. The class makes its own problems, so there is no data.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  holdout: 24                 # fixed seeds to evaluate on

environment:
  use: guess.py:Guess
  args: {highest: 9}
  max_turns: 2
  max_tokens: 64              # of the turns and the hint between them

rollout:
  max_new_tokens: 16          # in each turn; one that is cut ends its episode
  max_staleness: 0
  drop_flat_groups: false

learner:
  steps: 16
  groups_per_step: 4
  lr: 2e-5

eval:
  samples: 4
