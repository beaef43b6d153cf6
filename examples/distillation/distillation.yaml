# On-policy distillation: a larger model of the same family grades each token that the student samples.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

teacher:
  name: HuggingFaceTB/SmolLM2-360M-Instruct

data:
  train: questions.csv
  holdout: 24

rewards:
  - {use: last_number, weight: 0}   # it is only recorded: the teacher is all that the student learns from

rollout:
  group_size: 4
  max_new_tokens: 16
  max_staleness: 0

learner:
  steps: 16
  groups_per_step: 6
  lr: 2e-5
  schedule: linear

eval:
  samples: 4
  metric: last_number
