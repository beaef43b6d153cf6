# An agent that makes two calls with the `openai` client (pip install openai). Minutes on a CPU.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

agent:
  use: two_steps.py:run       # it makes its own problems, so there is no data
  max_context: 128

rollout:
  group_size: 8
  max_new_tokens: 16          # in each call
  max_staleness: 0
  drop_flat_groups: false

learner:
  steps: 20
  groups_per_step: 4
  lr: 2e-5
