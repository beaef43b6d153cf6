# A cold start: the model has never called a tool, so GRPO alone earns nothing. A few supervised steps teach it
# how to call one, and GRPO that it had better do so. Minutes on a CPU.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  chat_template: calculator.jinja

data:
  holdout: 48

environment:
  use: calculator.py:Calculator
  max_turns: 2
  max_tokens: 128

rewards: ["calculator.py:right"]

warm_start:
  data: calculator.jsonl      # 32 right answers, half of them with the tool
  steps: 8
  batch_size: 4
  lr: 1e-4

rollout:
  group_size: 8
  max_new_tokens: 48
  max_staleness: 0
  drop_flat_groups: false

learner:
  steps: 6
  groups_per_step: 3
  lr: 2e-5
