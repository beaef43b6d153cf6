# SNIPS' intents. `data.train` is given on the command line.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data:
  prompt: text
  answer: intent
  system_prompt: "Reply with only one of: AddToPlaylist, BookRestaurant, GetWeather, PlayMusic, RateBook, SearchCreativeWork, SearchScreeningEvent."
rewards: [{use: "peer_rewards.py:is_the_label"}]
rollout: {group_size: 8, max_new_tokens: 8}
generator: {backend: transformers}
learner: {groups_per_step: 4}
