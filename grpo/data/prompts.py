"""Rows as the model reads them: the chat template applied once, and exactly one BOS."""

import itertools
import logging
from typing import TYPE_CHECKING

from grpo.config import DataConfig
from grpo.data.rows import Row, Rows
from grpo.episode import Chat, Prompt
from grpo.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger(__name__)

_BATCH = 1024


class Prompts:
    def __init__(
        self,
        rows: Rows,
        config: DataConfig,
        tokenizer: "PreTrainedTokenizerBase",
        stop_ids: frozenset[int],
        room: int | None,
    ) -> None:
        """`room` is the longest prompt that the model's context takes beside a whole completion."""
        self.stop_ids = stop_ids
        self._rows, self._config, self._tokenizer = rows.rows, config, tokenizer
        # The wrapper looks at each id in Python, and may tidy the spaces that the model wrote.
        self._decoder = getattr(tokenizer, "backend_tokenizer", tokenizer)
        self._bos = tokenizer.bos_token_id
        self._wants_bos = tokenizer.encode("a")[0] == self._bos
        self._reply_header = self._find_reply_header()

        lengths = [
            len(ids)
            for start in range(0, len(self._rows), _BATCH)
            for ids in self._encode([self._render(row) for row in self._rows[start : start + _BATCH]])
        ]
        limit = config.max_prompt_tokens or room or max(lengths)
        self.usable_ids = [index for index, length in enumerate(lengths) if 0 < length <= limit]
        cure = "Raise data.max_prompt_tokens" if config.max_prompt_tokens else "Lower rollout.max_new_tokens"
        if not self.usable_ids:
            raise InputError(
                f"{config.train}: every prompt is over {limit} tokens; the shortest has {min(lengths)}. {cure}."
            )
        if skipped := len(lengths) - len(self.usable_ids):
            first = next(row for row, n in zip(self._rows, lengths, strict=True) if not 0 < n <= limit)
            message = "Skipping %d of %d prompts that are over %d tokens (the first: %s). %s to keep them."
            log.warning(message, skipped, len(lengths), limit, first.place, cure)
        self.longest = max(lengths[index] for index in self.usable_ids)

    def __getitem__(self, prompt_id: int) -> Prompt:
        row = self._rows[prompt_id]
        return Prompt(self._content(row), self._encode([self._render(row)])[0], row.columns)

    def decode(self, token_ids: list[int]) -> str:
        if token_ids[-1] in self.stop_ids:  # not every stop token is marked as special
            token_ids = token_ids[:-1]
        return str(self._decoder.decode(token_ids, skip_special_tokens=True))

    def _content(self, row: Row) -> str | Chat:
        if not isinstance(row.content, str) or not self._config.use_chat_template:
            return row.content
        already_rendered = self._reply_header and self._reply_header in row.content
        if already_rendered or not self._tokenizer.chat_template:
            return row.content
        return [{"role": "user", "content": row.content}]

    def _render(self, row: Row) -> str:
        if isinstance(content := self._content(row), str):
            return content
        if not self._tokenizer.chat_template:
            raise InputError(
                f"{row.place}: is a chat, but the model has no chat template. "
                "Use text prompts, or set model.name to an instruction-tuned model."
            )
        return self._apply_template(content, row.place, reply=True)

    def _apply_template(self, chat: Chat, place: str, reply: bool) -> str:
        try:
            arguments = self._config.chat_template_args
            return str(
                self._tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=reply, **arguments)
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(
                f"{place}: the model's chat template refuses it: {error}. "
                "Check the messages' roles and contents, and data.chat_template_args."
            ) from error

    def _find_reply_header(self) -> str:
        """The marked-up line that opens the assistant's turn. Text that has it has been rendered already."""
        if not self._tokenizer.chat_template or not self._config.use_chat_template:
            return ""
        chat = [{"role": "user", "content": "a"}]
        closed, opened = (self._apply_template(chat, "A user's message", reply) for reply in (False, True))
        header = opened.removeprefix(closed).strip().partition("\n")[0] if opened.startswith(closed) else ""
        return header if any(token in header for token in self._tokenizer.get_added_vocab()) else ""

    def _encode(self, texts: list[str]) -> list[list[int]]:
        encoded = self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [self._with_one_bos(ids) for ids in encoded["input_ids"]]

    def _with_one_bos(self, ids: list[int]) -> list[int]:
        if self._wants_bos or ids[:1] == [self._bos]:
            return [self._bos, *itertools.dropwhile(lambda token: token == self._bos, ids)]
        return ids
