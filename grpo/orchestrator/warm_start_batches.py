"""Makes the batches of a warm start, from demonstrations or from the training rows' gold values."""

import logging
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from grpo.config import DataConfig, WarmStartConfig
from grpo.config.root import Config
from grpo.data.demonstrations import Demonstrations
from grpo.data.gold_replies import GoldReplies
from grpo.data.prompts import Prompts
from grpo.data.rendering import Encoder
from grpo.envs.reasoning import thinks_first
from grpo.errors import InputError
from grpo.model.chat_template import end_of_reply
from grpo.rollout.prompt_source import Order
from grpo.types import TrainingSample

if TYPE_CHECKING:
    from grpo.model.source import Source

log = logging.getLogger(__name__)


class Batches:
    """Gives the samples of any step of the warm start, as a pure function of the seed."""

    def __init__(
        self,
        rows: Demonstrations | GoldReplies,
        samples_of: Callable[[int], list[TrainingSample]],
        config: WarmStartConfig,
        seed: int,
        model_context: int | None,
    ) -> None:
        """Renders each row that will be used, for its errors and its length."""
        self.longest = 0
        self._samples_of = samples_of
        self._size = config.batch_size
        shuffled = Order(range(len(rows)), seed, shuffle=True)
        used: list[int] = []
        too_long: list[int] = []
        for drawn in range(len(rows)):
            if len(used) == config.steps * config.batch_size:
                break
            row = shuffled(drawn).prompt_id
            length = max((len(sample.token_ids) for sample in samples_of(row)), default=0)
            if model_context and length > model_context:
                too_long.append(row)
            elif length:
                used.append(row)
                self.longest = max(self.longest, length)
        if not used:
            raise InputError(
                f"warm_start: each row of {rows.name} is over the model's {model_context} tokens. Shorten them."
            )
        if too_long:
            message = "Skipping %d demonstrations that are over the model's %d tokens (the first: %s)."
            log.warning(message, len(too_long), model_context, rows.location(min(too_long)))
        self._order = Order(used, seed, shuffle=True)

    def __call__(self, step: int) -> list[TrainingSample]:
        refs = map(self._order, range((step - 1) * self._size, step * self._size))
        return [sample for ref in refs for sample in self._samples_of(ref.prompt_id)]


def demonstration_batches(
    config: Config, rows: Demonstrations, source: "Source", of_tasks: list[DataConfig]
) -> Batches:
    """Returns the batches of warm_start.data. `of_tasks` has the settings that render each task's prompts."""
    assert config.warm_start
    rendering = _rendering_of_demonstrations(config, of_tasks)
    samples_of = partial(rows.samples, encoder=Encoder.of(source), config=rendering)
    return Batches(rows, samples_of, config.warm_start, config.run.seed, source.context)


def _rendering_of_demonstrations(config: Config, of_tasks: list[DataConfig]) -> DataConfig:
    """Returns the top level's data settings with its environment's tools, which a task that has them has found."""
    for task, settings in zip(config.by_task.values(), of_tasks, strict=True):
        tools = settings.chat_template_args.get("tools")
        if tools and task.environment is config.environment:
            arguments = config.data.chat_template_args | {"tools": tools}
            return config.data.model_copy(update={"chat_template_args": arguments})
    return config.data


def gold_batches(config: Config, prompts: Prompts, source: "Source") -> Batches:
    """Returns the batches of warm_start.from_answers."""
    assert config.warm_start
    tokenizer = source.tokenizer
    is_chat = bool(config.data.use_chat_template and tokenizer.chat_template)
    if is_chat and thinks_first(tokenizer, config.data.chat_template_args):
        raise InputError(
            f"warm_start.from_answers: {source.name} thinks before it replies, and bare gold values would teach it to "
            "skip that. Remove warm_start, and add the reward stated_answer. If the model need not think and has a "
            "switch for that, set 'data.chat_template_args={enable_thinking: false}'."
        )
    rows = GoldReplies(prompts, tokenizer, end_of_reply(tokenizer, source.stop_ids, is_chat))
    return Batches(rows, rows.samples, config.warm_start, config.run.seed, source.context)
