"""Chooses the prompt, the rewards, the lengths, the learning rates and the steps, each with its reason.

docs/explanation/recipes.md has the runs that these numbers come from.
"""

import math
import re
from dataclasses import dataclass
from statistics import median

from grpo.commands.recipe.choices import Choice
from grpo.commands.recipe.kinds import Kind
from grpo.commands.recipe.model_facts import ModelFacts
from grpo.commands.recipe.sample import Sample
from grpo.config.root import Config

# The learning rates for a model of this width. AdamW's best rate falls in proportion as the width grows.
_WIDTH = 576
_SUPERVISED_LR = 1.5e-4
_LR_AFTER_A_WARM_START = 1e-5
_LR = 2e-5
_LORA_FACTOR = 10
_HIGHEST_LR = 5e-4

# How much a warm start trains on:
_BATCH_SIZE = 16
_LEAST_LABELLED_ROWS = 640
_ROWS_A_LABEL = 40
_OTHER_ROWS = 960
_MOST_EPOCHS = 3

_STEPS = 100
_STEPS_AFTER_A_WARM_START = 20
_HELD_OUT = 200
_THINKING_TOKENS = 4096
_MOST_REASONING_TOKENS = 1024


@dataclass(frozen=True)
class Recipe:
    """Chooses the settings for one task and one model."""

    given: Config  # the user's settings, with the columns
    sample: Sample
    kind: Kind
    model: ModelFacts
    reward: str  # names the function `score`
    may_start_warm: bool

    def choices(self) -> list[Choice]:
        parts = [self._prompt, self._holdout, self._rewards, self._warm_start, self._rollout, self._learner, self._eval]
        return [choice for part in parts for choice in part()]

    @property
    def _why_it_needs_room(self) -> str | None:
        """Returns why a good reply is more than the gold value, or None if it is not."""
        if self.model.thinks:
            return "the model thinks before it replies"
        if self.given.environment or self.given.agent:
            return "the model acts before it answers"
        if self.sample.asks_for_reasoning(self.given.data.system_prompt or ""):
            return "the prompts ask for more than the answer"
        return None if self.kind.is_whole_reply else "the model has to work its reply out"

    @property
    def starts_warm(self) -> bool:
        return self.may_start_warm and not self.given.warm_start and not self._why_it_needs_room

    def _prompt(self) -> list[Choice]:
        choices = []
        instruction = self.kind.instruction
        given_template = self.given.data.template or "{prompt}"
        template = given_template
        why = "This asks for the form that the reward pays for."
        has_instructions = self.sample.has_own_system_prompts or self.given.data.system_prompt
        if instruction and not self.given.agent:
            if self.model.takes_system_prompt and not has_instructions:
                choices.append(Choice("data.system_prompt", instruction, f"{why} The exported model keeps it."))
            elif self.kind.needs_its_instruction or not has_instructions:
                escaped = re.sub(r"\{[^{}]+\}", r"{\g<0>}", instruction)  # or braces would name a column
                template = f"{escaped}\n\n{template}"
        labels_are_positions = self.sample.labels[:1] in (["0"], ["1"])
        has_options = self.sample.adds_options or re.search(r"\{(?:choices|options)\}", template, re.IGNORECASE)
        if labels_are_positions and has_options:
            template += f"\n\nAnswer with the position of the right option, counted from {self.sample.labels[0]}."
        if not self.model.is_chat:
            template += "\n\nAnswer:\n"
            why += " The model has no chat template, so the last line marks where its reply begins."
        if template != given_template:
            choices.append(Choice("data.template", template, why))
        return choices

    @property
    def _held_out(self) -> int:
        if self.given.data.eval:
            return 0
        distinct = len(set(self.sample.prompts))
        return min(self.sample.size // 10, distinct // 2, _HELD_OUT)

    def _holdout(self) -> list[Choice]:
        why = "These prompts stay out of training, to evaluate on. Or name a file in `eval`."
        return [Choice("data.holdout", self._held_out, why)] if self._held_out else []

    def _rewards(self) -> list[Choice]:
        score = {"use": self.reward, "weight": 1}
        why = f"An episode's reward is the weighted sum of these. `score` gives {self.kind.gives}"
        if self.kind.is_scored_per_episode:
            score["per"] = "episode"
            why += " With `per: episode`, each reply has its own time-out, and a slow one costs no other its score."
        rewards = [score, self.kind.partial_credit] if self.kind.partial_credit else [score]
        return [Choice("rewards", rewards, f"{why} {self.kind.why_partial_credit}")]

    def _warm_start(self) -> list[Choice]:
        if not self.starts_warm:
            return []
        labels = len(self.kind.labels)
        wanted = max(_LEAST_LABELLED_ROWS, _ROWS_A_LABEL * labels) if labels else _OTHER_ROWS
        steps = math.ceil(min(wanted, _MOST_EPOCHS * self.sample.size) / _BATCH_SIZE)
        enough = f"enough to see each of the {labels} labels often" if labels else "enough to learn the form"
        why = (
            "A model that never gives the exact answer gets no signal from RL. Here the gold value is the whole "
            "reply, so supervised steps on it come first, and there is no reasoning that they could teach it to skip."
        )
        return [
            Choice("warm_start.from_answers", True, why),
            Choice("warm_start.steps", steps, f"{steps * _BATCH_SIZE:,} rows in batches of {_BATCH_SIZE}: {enough}."),
            self._learning_rate("warm_start.lr", _SUPERVISED_LR, "Supervised steps take a far higher rate than RL."),
            Choice("warm_start.warmup_steps", steps // 10, "AdamW's first updates are its roughest."),
            Choice("warm_start.schedule", "linear", "The rate falls, so that the last batch does not sway the result."),
        ]

    def _rollout(self) -> list[Choice]:
        tokens, why = self._reply_tokens()
        prompt_tokens = max(map(self.model.count_tokens, self.sample.prompts))
        if context := self.model.context:
            room = max(context - 2 * prompt_tokens, context // 4)
            if tokens > room:
                tokens = room
                why = f"This leaves room for the prompts in the model's {context:,} tokens."
        return [
            Choice("rollout.group_size", 8, "Each prompt gets this many completions. The better ones are reinforced."),
            Choice("rollout.max_new_tokens", tokens, why),
        ]

    def _reply_tokens(self) -> tuple[int, str]:
        lengths = sorted(map(self.model.count_tokens, set(self.sample.golds))) or [0]
        longest = lengths[-1 - len(lengths) // 1000]  # one row in a thousand may be a stray
        for_the_answer = _rounded_up(longest * 1.25 + 12, 8)
        reason = self._why_it_needs_room
        if not reason:
            return for_the_answer, f"The gold values take up to {longest} tokens. A sentence around one fits too."
        if self.model.thinks:
            tokens = _THINKING_TOKENS
        else:  # longer problems take longer to work out
            usual_prompt = median(map(self.model.count_tokens, self.sample.prompts))
            tokens = min(_rounded_up(8 * usual_prompt, 64), _MOST_REASONING_TOKENS)
            tokens = max(tokens, self.kind.least_tokens or 256, 2 * for_the_answer)
        return tokens, f"Replies need room, as {reason}. Raise this if many are cut."

    def _learner(self) -> list[Choice]:
        if self.starts_warm:
            steps = Choice("learner.steps", _STEPS_AFTER_A_WARM_START, "RL has only the warm start's mistakes to mend.")
            lr = self._learning_rate("learner.lr", _LR_AFTER_A_WARM_START, "It is low, to keep what was learned.")
        else:
            why = "A first run. Raise it while the score rises, and the finished run goes on."
            if self.kind.is_whole_reply and self._why_it_needs_room:
                why += f" There is no warm start from the gold values, as {self._why_it_needs_room}."
            steps = Choice("learner.steps", _STEPS, why)
            lr = self._learning_rate("learner.lr", _LR, "For a run of thousands of steps, take a third of it.")
        why = "A step trains on this many prompts whose rewards differ. With several GPUs, take more."
        return [steps, Choice("learner.groups_per_step", 8, why), lr]

    def _learning_rate(self, key: str, at_the_usual_width: float, remark: str) -> Choice:
        rate = at_the_usual_width * _WIDTH / self.model.width
        why = f"This suits a model of width {self.model.width:,}"
        if self.given.model.lora:
            rate *= _LORA_FACTOR
            why += ", with LoRA"
        return Choice(key, float(f"{min(rate, _HIGHEST_LR):.2g}"), f"{why}. {remark}")

    def _eval(self) -> list[Choice]:
        if self.model.thinks:  # their makers advise against greedy decoding, in which they loop
            return [Choice("eval.temperature", 0.6, "Models that think tend to repeat themselves at a lower one.")]
        return [Choice("eval.temperature", 0.01, "Evaluations decode greedily, as the model will be used.")]


def _rounded_up(value: float, unit: int) -> int:
    return math.ceil(value / unit) * unit
