"""Gathers what a plan needs to know of a run, from its settings and its model's config."""

from dataclasses import dataclass, replace

import torch

from grpo.commands.plan.arithmetic import Arithmetic
from grpo.config import TaskSettings
from grpo.config.root import Config
from grpo.errors import InputError
from grpo.generator.vllm.memory import Served, check_tensor_parallel, tensor_parallel_sizes
from grpo.learner.memory import Memory
from grpo.model.cards import Card
from grpo.model.source import Source
from grpo.orchestrator.limits import check_agents_context
from grpo.orchestrator.model_setup import learner_settings

_ASSUMED_PROMPT = 1024  # tokens, as the data is not read


@dataclass(frozen=True)
class Episode:
    """Holds the tokens of a task's longest episode."""

    prompt: int
    completion: int
    is_prompt_assumed: bool

    @property
    def context(self) -> int:
        return self.prompt + self.completion


class Workload:
    """Holds a run's settings, with the estimates for its models. It refuses settings that no hardware could run."""

    def __init__(self, config: Config, card: Card) -> None:
        self.config = config
        self.source = Source.without_tokenizer(config.model.name, config.model.vision)
        check_tensor_parallel(self.source.config, config.generator.tensor_parallel)
        self.server_sizes = tensor_parallel_sizes(self.source.config)
        check_agents_context(config, self.source.context)
        episodes = [longest_episode(task, self.source.context) for task in config.by_task.values()]
        self.episode = max(episodes, key=lambda episode: episode.context)
        self.are_prompts_bounded = not any(episode.is_prompt_assumed for episode in episodes)
        self.source.check_context(self.episode.context)

        is_bfloat16 = config.model.dtype == "bfloat16" or (config.model.dtype == "auto" and card.bfloat16)
        dtype = torch.bfloat16 if is_bfloat16 else torch.float32
        if is_bfloat16 and not card.bfloat16:
            raise InputError(f"model.dtype: is bfloat16, which a {card.name} lacks. Set it to auto.")
        self.dtype = dtype
        teacher = _local_teacher(config, self.episode.context)
        settings = replace(learner_settings(config, self.episode.context), teacher=teacher)
        self.memory = Memory(self.source, settings, max(config.group_sizes), dtype)
        self.served = Served.of(self.source, dtype, config.generator.args)
        self.policy = Arithmetic.of(self.source)
        self.teacher = Arithmetic.of(teacher) if teacher else None

    @property
    def episodes_per_step(self) -> float:
        tasks = self.config.by_task
        group_size = sum(share * tasks[name].rollout.group_size for name, share in self.config.task_shares.items())
        return self.config.learner.groups_per_step * group_size

    def servers_context(self, on_other_nodes: bool) -> int:
        """Returns the length that a server must hold. `grpo generator` reads no data, and may take the model's own."""
        if on_other_nodes and not self.are_prompts_bounded:
            return self.source.context or self.episode.context
        return self.episode.context


def longest_episode(task: TaskSettings, of_the_model: int | None) -> Episode:
    if task.agent:  # its calls grow, by its own words or the model's, up to the context
        context = task.agent.context(of_the_model)
        prompt = min(_ASSUMED_PROMPT, context // 2)
        return Episode(prompt, context - prompt, is_prompt_assumed=False)
    given = task.data.max_prompt_tokens
    completion = task.max_episode_tokens
    room = of_the_model - completion if of_the_model else given or _ASSUMED_PROMPT
    if room < (given or 1):
        prompt_is = f"{task.key('data.max_prompt_tokens')} of {given:,}" if given else "a prompt"
        cure = "Lower them until they add up to that at most" if given else "Lower it"
        raise InputError(
            f"{task.key(task.max_episode_tokens_key)}: {completion:,} tokens and {prompt_is} don't fit the model's "
            f"context of {of_the_model:,}. {cure}."
        )
    return Episode(given or min(_ASSUMED_PROMPT, room), completion, is_prompt_assumed=not given)


def _local_teacher(config: Config, context: int) -> Source | None:
    if not (config.teacher and config.teacher.name):
        return None
    try:
        teacher = Source.without_tokenizer(config.teacher.name)
        teacher.check_context(context)
    except InputError as error:
        raise InputError(str(error).replace("model.name:", "teacher.name:", 1)) from error
    if teacher.context and teacher.context < context:
        raise InputError(
            f"teacher.name: {teacher.name} takes {teacher.context:,} tokens, and an episode may have {context:,}. "
            "Set data.max_prompt_tokens and rollout.max_new_tokens to less."
        )
    return teacher
