# A small model learns to answer "What is 3 + 4?" briefly and rightly, in minutes, on a laptop's CPU.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: addition.jsonl       # the 100 sums of two digits; the path counts from this file's folder

rewards:
  - use: last_number          # 1 when the reply's last number is the row's `answer`, else 0

rollout:
  group_size: 8               # replies to each question; the better ones are reinforced
  max_new_tokens: 16
  max_staleness: 0            # on a CPU generator and learner take turns anyway, and fresh replies teach fastest
  truncated: penalize         # a reply that did not end in time gets 0, whatever it says
  drop_flat_groups: false     # near the end most groups are all right: don't search for others

learner:
  steps: 30
  groups_per_step: 4
  lr: 2e-5                    # twenty times the default: in a short run, bfloat16 would round smaller steps away
