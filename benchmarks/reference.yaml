# The reference work. `data.train` is given on the command line: a GSM8K file.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
rewards: [{use: "peer_rewards.py:dense"}]
rollout: {group_size: 8, max_new_tokens: 64}
generator: {backend: transformers}
learner: {groups_per_step: 4}
