"""Estimates how long each side takes for a step, from the card's peak figures and assumed shares of them.

Completions are taken to be spread evenly from nothing to their limit, and prompts to have half of theirs. The time in
environments and rewards, and that for groups which are dropped, is not counted.
"""

import math

from grpo.commands.plan.layout import Split
from grpo.commands.plan.workload import Episode, Workload
from grpo.config import LearnerConfig
from grpo.generator.vllm.memory import ServerMemory
from grpo.model.cards import Card
from grpo.model.hardware import dtype_name

# Shares of the maker's figures.
_ARITHMETIC = 0.45
_ARITHMETIC_WITH_EXPERTS = 0.3
_BANDWIDTH = 0.7
# Bytes a second.
_NETWORK = 12.5e9  # for each GPU of a node
_TO_THE_HOST = 10e9
_SYNC = 5e9
_ADAMW_ON_THE_HOST = 0.5e9  # values a second, for each rank
# Seconds for a layer of one decoding step, however few its tokens.
_LAUNCH_IN_VLLM = 50e-6
_LAUNCH_IN_TRANSFORMERS = 1e-3
_ALL_REDUCE = 20e-6


def average_length(episode: Episode) -> float:
    return episode.context / 2


def _average_seen(episode: Episode) -> float:
    """Returns the tokens before the average token. Long completions have more tokens, so count for more."""
    return episode.prompt / 2 + episode.completion / 3


def sync_seconds(workload: Workload) -> float:
    return workload.memory.weights / _SYNC


def _flops(workload: Workload, card: Card) -> float:
    share = _ARITHMETIC_WITH_EXPERTS if workload.policy.experts else _ARITHMETIC
    return share * card.flops(dtype_name(workload.dtype))


def training_seconds(workload: Workload, split: Split, config: LearnerConfig, sharded_over: int) -> float:
    episode = workload.episode
    teams = split.learners // config.context_parallel  # each works on a micro-batch of its own
    busy_teams = min(teams, workload.episodes_per_step / config.updates_per_step)
    prompts = config.groups_per_step * episode.prompt / 2
    tokens = (prompts + workload.episodes_per_step * episode.completion / 2) / busy_teams
    in_a_pass = max(config.micro_batch_tokens, average_length(episode))
    passes = config.updates_per_step * math.ceil(tokens / config.updates_per_step / in_a_pass)

    computing = tokens / config.context_parallel * _seconds_for_a_token(workload, split, config)
    sharding = passes * _sharding_seconds(workload, split, sharded_over)
    return max(computing, sharding) + config.updates_per_step * _update_seconds(workload, split, config, sharded_over)


def _seconds_for_a_token(workload: Workload, split: Split, config: LearnerConfig) -> float:
    card = split.cluster.card
    policy = workload.policy
    seen = _average_seen(workload.episode)
    # The backward pass is worth two forward passes, or one if the weights need no gradient. Adapted experts do.
    forward_passes = 2 if workload.config.model.lora and not policy.experts else 3
    forward_passes += config.activation_checkpointing + bool(config.kl_coef) + bool(workload.config.teacher)
    flops = forward_passes * policy.flops(seen) + (workload.teacher.flops(seen) if workload.teacher else 0)
    seconds = flops / _flops(workload, card)
    width = workload.dtype.itemsize
    if config.context_parallel > 1:  # queries, keys, values and the result change hands
        values = sum(
            (shape.heads + shape.key_heads) * (shape.key_size + shape.value_size) for shape in policy.attention
        )
        seconds += forward_passes * width * values / _link(card)
    if config.offload_activations:
        seconds += 2 * policy.layers * policy.hidden_size * width / _TO_THE_HOST
    return seconds


def _sharding_seconds(workload: Workload, split: Split, ranks: int) -> float:
    """Returns the time in which a pass gathers the weights twice, and reduces the gradient in float32."""
    memory = workload.memory
    sent = (2 * memory.weights + 4 * memory.trained_parameters) * (ranks - 1) / ranks
    speed = _link(split.cluster.card)
    if ranks > split.cluster.per_node:
        speed = min(speed, _NETWORK * split.cluster.per_node)
    return sent / speed


def _update_seconds(workload: Workload, split: Split, config: LearnerConfig, sharded_over: int) -> float:
    values = workload.memory.trained_parameters / sharded_over
    seconds = 0.0
    if sharded_over < split.learners:  # the nodes add up their gradients
        seconds += 2 * 4 * values / _NETWORK
    if config.offload_optimizer:
        seconds += 2 * 4 * values / _TO_THE_HOST + values / _ADAMW_ON_THE_HOST
    return seconds


def _link(card: Card) -> float:
    return _BANDWIDTH * card.link * 1e9


def sampling_seconds(
    workload: Workload, card: Card, servers: int, gpus: int, memory: ServerMemory, cache: float
) -> tuple[float, float]:
    """Returns the seconds for a step's episodes, and for the longest episode. Each server has `gpus` GPUs."""
    config = workload.config
    episode = workload.episode
    policy = workload.policy
    seen = _average_seen(episode)
    servers = min(servers, config.max_groups_in_flight)  # a group stays on one server
    # A group waits for its longest episode, so on average half of its episodes have ended.
    running = config.max_groups_in_flight * max(config.group_sizes) / 2 / servers
    cached = memory.episode(math.ceil(seen))
    batch = min(running, memory.sequences, max(cache / max(cached, 1), 1))

    flops = gpus * _flops(workload, card)
    reading = (policy.share_read(batch) * memory.weights + batch * cached) / (_BANDWIDTH * card.bandwidth * 1e9)
    computing = batch * policy.flops(seen) / flops
    for_a_layer = _LAUNCH_IN_TRANSFORMERS if config.generator.backend == "transformers" else _LAUNCH_IN_VLLM
    if gpus > 1:  # after attention and after the feed-forward part, the GPUs add up their results
        for_a_layer += 2 * (_ALL_REDUCE + 2 * batch * policy.hidden_size * workload.dtype.itemsize / _link(card))
    for_a_token = max(reading, computing) + policy.layers * for_a_layer

    decoding = workload.episodes_per_step * episode.completion / 2 / (servers * batch) * for_a_token
    prompts = config.learner.groups_per_step * episode.prompt / 2 * policy.flops(episode.prompt / 4) / (servers * flops)
    return decoding + prompts, episode.completion * for_a_token
