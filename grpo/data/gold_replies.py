"""Makes a warm start's samples from the training rows: each prompt, with its gold value as the whole reply."""

from grpo.data.prompts import Prompts
from grpo.errors import InputError
from grpo.types import Tokenizer, TrainingSample, gold_texts


class GoldReplies:
    """Has a demonstration for each training prompt. The held-out prompts are not among them."""

    def __init__(self, prompts: Prompts, tokenizer: Tokenizer, end_of_reply: int) -> None:
        self._prompts = prompts
        self._tokenizer = tokenizer
        self._end_of_reply = end_of_reply
        self.name = prompts.rows.name
        if not any(map(gold_texts, prompts.rows.answers())):
            raise InputError(
                f"warm_start.from_answers: {self.name} has no gold values. Set data.answer to their column, "
                "or give demonstrations in warm_start.data."
            )

    def __len__(self) -> int:
        return len(self._prompts.usable_ids)

    def location(self, row: int) -> str:
        return self._prompts.rows.location(self._prompts.usable_ids[row])

    def samples(self, row: int) -> list[TrainingSample]:
        """Returns the row's sample, with the very prompt that a rollout has, or none without a gold value."""
        prompt = self._prompts[self._prompts.usable_ids[row]]
        if prompt.fault:
            raise InputError(prompt.fault)
        golds = gold_texts(prompt.columns.get("answer"))
        if not golds:
            return []
        reply = [*self._tokenizer.encode(golds[0], add_special_tokens=False, verbose=False), self._end_of_reply]
        token_ids = prompt.token_ids + reply
        loss_mask = [False] * len(prompt.token_ids) + [True] * len(reply)
        return [TrainingSample(token_ids, loss_mask, temperature=1.0, media=prompt.media)]
