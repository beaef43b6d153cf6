"""Tokenises prompts, with the chat template applied once and exactly one BOS, and skips those that are too long."""

import functools
import itertools
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grpo.config import DataConfig
from grpo.data.extras import Shown
from grpo.data.image_tokens import ImageTokens
from grpo.data.record import BadRow
from grpo.data.rendering import Encoder, one_bos, render, with_system
from grpo.data.rows import Rows
from grpo.errors import InputError
from grpo.images import images_in
from grpo.media import BadMedia, ModelInput
from grpo.types import Chat, Prompt

log = logging.getLogger(__name__)

_BATCH = 256
_NO_LIMIT = 1 << 40
_COUNTED = 4000  # a set of up to this many prompts is tokenised in full
_SLACK = 4  # tokens: a BOS, and words that split differently beside the template's text
# A template adds a fixed number of tokens to such chats, so it needn't run on each, unless it may refuse some.
_ONE_TURN = {("user",), ("system", "user")}
_REFUSES_CONTENT = re.compile(r"if\b[^%]*content[^%]*%\}[-\s{]*raise_exception")
_MAX_CACHED_WORDS = 200_000
_RARE_WORD = re.compile(r"\d{4}|^.{40}", re.DOTALL)  # these would crowd common words out of the cache


class TokenBound(dict[str, int]):
    """Gives an upper bound on a text's tokens, many times faster than tokenising it.

    Tokenizers merge nothing across a space, so each word's count is cached. No token is shorter than a byte.
    """

    def __init__(self, count: Callable[[str], int]) -> None:
        self._count = count

    def __call__(self, text: str) -> int:
        first, *words = text.split(" ")
        return len(first.encode()) + sum(map(self.__getitem__, words))

    def __missing__(self, word: str) -> int:
        if len(self) >= _MAX_CACHED_WORDS or _RARE_WORD.search(word):
            return len(word.encode()) + 1
        count = self._count(f" {word}")
        self[word] = count
        return count


class Prompts:
    """Gives each row of a set as a tokenised prompt, and knows which rows are short enough to use."""

    def __init__(self, rows: Rows, config: DataConfig, encoder: Encoder, room: int | None) -> None:
        """Measures the prompts. `room` is the longest one that fits the model's context beside a whole completion."""
        tokenizer = encoder.tokenizer
        self.stop_ids = encoder.stop_ids
        self.rows = rows
        self._config = config
        self._tokenizer = tokenizer
        self._encoder = encoder
        self._vision = encoder.vision if rows.has_images else None
        self._wraps_text = bool(config.use_chat_template and tokenizer.chat_template)
        # transformers' wrapper is slow on small inputs, loops over ids in Python, and may tidy a completion's spaces.
        self._backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
        self._with_one_bos = one_bos(tokenizer)
        self._reply_header = self._find_reply_header()
        self._checked: set[str] = set()  # the parts of a row that are known to reach the model, or not to

        limit = config.max_prompt_tokens or room or _NO_LIMIT
        placed = rows.with_withheld
        of_images = ImageTokens(placed, self._vision) if self._vision else None
        image_tokens = of_images.known if of_images else np.zeros(len(placed), np.int64)
        lengths = self._measure(placed, limit) + image_tokens
        fits = (lengths > 0) & (lengths <= limit)
        is_wanted = ~np.isin(placed.ids, rows.withheld)
        is_usable = fits & is_wanted
        self.usable_ids: list[int] = placed.ids[is_usable].tolist()
        if len(self.usable_ids) < len(rows):
            self._report_long_prompts(lengths[is_wanted], fits[is_wanted], limit)
        # The order has more rows than are usable, so that no setting which is free to change moves a run's place in it.
        has_place = fits.copy()
        if rows.has_additions:
            has_place[~fits] = self._count_plainly(placed.ids[~fits], limit) + image_tokens[~fits] <= limit
        self.ordered_ids: list[int] = placed.ids[has_place].tolist()
        self.passed_over = frozenset(placed.ids[has_place & ~is_usable].tolist())
        self.longest = int(lengths[is_usable].max())
        if of_images:
            self.longest = min(config.max_prompt_tokens or self.longest + of_images.reserve, limit)
        self._subset_sizes = Counter(map(rows.subset, self.usable_ids))

    def _report_long_prompts(self, lengths: NDArray[np.int64], fits: NDArray[np.bool_], limit: int) -> None:
        """Warns of the prompts that are skipped, or raises InputError if all of them are."""
        rows = self.rows
        cure = "Raise data.max_prompt_tokens" if self._config.max_prompt_tokens else "Lower rollout.max_new_tokens"
        if self._vision:
            cure += ", or have model.vision.processor scale images down"
        if not fits.any():
            raise InputError(
                f"{rows.name}: every prompt is over {limit} tokens; the shortest has {lengths.min()}. {cure}."
            )
        skipped = rows.ids[~fits]
        message = "Skipping %s of %s prompts that are over %d tokens (the first: %s). %s to keep them."
        log.warning(message, f"{len(skipped):,}", f"{len(rows):,}", limit, rows.location(int(skipped[0])), cure)

    def __getitem__(self, prompt_id: int) -> Prompt:
        try:
            row = self.rows[prompt_id]
            shown = row.shown
            model_input = self._tokenize(prompt_id, shown)
        except (BadRow, BadMedia) as problem:
            return Prompt("", [], fault=f"{self.rows.location(prompt_id)}: {problem}.")
        as_given = shown.content if shown.text is None else shown.text
        return Prompt(
            content=self._wrap(shown),
            token_ids=model_input.token_ids,
            media=model_input.media,
            columns=row.columns,
            template_args=self._own_args(shown),
            reply_start=shown.reply_start,
            as_in_the_row=as_given,
        )

    def _tokenize(self, prompt_id: int, shown: Shown) -> ModelInput:
        text = self._render(prompt_id, shown)
        try:
            model_input = self._encoder.encode(text, shown.content, lambda text: self._encode([text])[0])
        except InputError as error:
            raise BadRow(str(error)) from None
        length = len(model_input)
        if self._vision and length > self.longest:  # the tokens of its images were only estimated
            raise BadRow(f"has {length:,} tokens, over {self.longest:,}. Raise data.max_prompt_tokens to keep it")
        return model_input

    def subset(self, prompt_id: int) -> tuple[str, int]:
        """Returns the name of the prompt's part of the data, and how many prompts that has."""
        part = self.rows.subset(prompt_id)
        name = f"{part} in {self.rows.name}" if part else self.rows.name
        return name, self._subset_sizes[part]

    def _measure(self, rows: Rows, limit: int) -> NDArray[np.int64]:
        """Returns each prompt's length in tokens. In a large set, a prompt that surely fits gets an upper bound."""
        ids = rows.ids
        if len(rows) <= _COUNTED:
            return self._count(ids, limit)
        lengths = np.fromiter(self._bounds(ids), np.int64, len(rows))
        counted = lengths > limit
        longest_that_fit = np.argsort(np.where(counted, 0, lengths))[-_COUNTED // 2 :]
        counted[longest_that_fit] = True  # these decide `longest`
        sampled = np.random.default_rng(0).choice(len(counted), _COUNTED // 2)
        counted[sampled] = True  # and these test the bound
        counts = self._count(ids[counted], limit)
        if (counts > lengths[counted]).any():
            log.info("Tokenising each prompt, since this tokenizer or chat template defeats the quick estimate.")
            return self._count(ids, limit)
        lengths[counted] = counts
        return lengths

    def _count(self, ids: NDArray[np.int64], limit: int) -> NDArray[np.int64]:
        return self._count_shown(self.rows.contents(ids), limit)

    def _count_plainly(self, ids: NDArray[np.int64], limit: int) -> NDArray[np.int64]:
        return self._count_shown(((row, self.rows.without_additions(row)) for row in ids.tolist()), limit)

    def _count_shown(self, rows: Iterator[tuple[int, Shown]], limit: int) -> NDArray[np.int64]:
        texts = itertools.starmap(self._render_to_measure, rows)
        counts: list[int] = []
        while batch := list(itertools.islice(texts, _BATCH)):
            counts += map(len, self._encode([self._start_if_too_long(text, limit) for text in batch]))
        return np.array(counts, np.int64)

    def _start_if_too_long(self, text: str, limit: int) -> str:
        """Returns only the text's start if that is over the limit, since tokenising megabytes takes seconds."""
        start = text[: max(16 * limit, 1 << 14)]
        if len(start) < len(text) and len(self._encode([start])[0]) > limit:
            return start
        return text

    def _bounds(self, ids: NDArray[np.int64]) -> Iterator[int]:
        bound = TokenBound(lambda text: len(self._backend.encode(text, add_special_tokens=False)))
        system_bound = functools.lru_cache(maxsize=64)(bound.__call__)
        may_refuse = bool(_REFUSES_CONTENT.search(str(self._tokenizer.chat_template)))
        overheads: dict[tuple[str, ...], int] = {}  # what the template adds, by the messages' roles
        for prompt_id, shown in self.rows.contents(ids):
            chat = self._wrap(shown)
            roles = _plain_roles(chat)
            has_fixed_overhead = roles in _ONE_TURN and not (may_refuse or shown.template_args or shown.reply_start)
            if isinstance(chat, str) or not has_fixed_overhead:
                yield bound(self._render_to_measure(prompt_id, shown)) + _SLACK
                continue
            if roles not in overheads:
                text = self._render(prompt_id, Shown([{"role": role, "content": "a"} for role in roles]))
                overheads[roles] = len(self._encode([text])[0]) + _SLACK
            system = system_bound(chat[0]["content"]) if len(chat) == 2 else 0
            yield overheads[roles] + system + bound(chat[-1]["content"])

    def _wrap(self, shown: Shown) -> str | Chat:
        """Returns the prompt as rewards get it: with the system prompt, and as a chat where the model takes one."""
        content = shown.content
        system = shown.system or self._config.system_prompt
        if isinstance(content, str):
            if self._reply_header and self._reply_header in content:
                return content
            if not self._wraps_text:
                return f"{system}\n\n{content}" if system else content
            content = [{"role": "user", "content": content}]
        return with_system(content, system)

    def _own_args(self, shown: Shown) -> dict[str, Any]:
        """Returns the row's arguments for the template. The run's tools win, as only those can be called."""
        has_tools = "tools" in self._config.chat_template_args
        return {key: value for key, value in shown.template_args.items() if key != "tools" or not has_tools}

    def _render_to_measure(self, prompt_id: int, shown: Shown) -> str:
        text = self._render(prompt_id, shown)
        if not self._vision or shown.is_on_disk:
            return text
        if count := len(images_in(shown.content)):
            try:
                self._vision.check_places(text, count)
            except InputError as error:
                raise InputError(f"{self.rows.location(prompt_id)}: {error}.") from None
        return text

    def _render(self, prompt_id: int, shown: Shown) -> str:
        chat = self._wrap(shown)
        if not isinstance(chat, str) and not self._tokenizer.chat_template:
            raise InputError(
                f"{self.rows.location(prompt_id)}: is a chat, but the model has no chat template. "
                "Set model.chat_template to a file that has one, or use text prompts."
            )
        try:
            arguments = self._config.chat_template_args | self._own_args(shown)
            text = chat if isinstance(chat, str) else render(self._tokenizer, chat, arguments, shown.reply_start)
        except Exception as error:  # a template is a program, and may raise anything
            raise _refusal(self.rows.location(prompt_id), error) from error
        self._report_what_is_not_shown(prompt_id, shown, chat, text)
        return text

    def _report_what_is_not_shown(self, prompt_id: int, shown: Shown, chat: str | Chat, text: str) -> None:
        """Checks each part of a row once, at the first row that has it. A template may ignore any of them."""
        template = "" if isinstance(chat, str) else str(self._tokenizer.chat_template)
        is_shown = {f"`{key}`": key in template for key in shown.template_args}
        if "tools" in shown.template_args and "tools" not in self._own_args(shown):
            is_shown["`tools`"] = False
        if shown.system:
            is_shown["`system`"] = shown.system.strip() in text
        if not isinstance(chat, str) and any("tool_calls" in message for message in chat):
            is_shown["earlier tool calls"] = "tool_calls" in template
        for part in is_shown.keys() - self._checked:
            self._checked.add(part)
            if not is_shown[part]:
                self._report_not_shown(part, self.rows.location(prompt_id), chat)

    def _report_not_shown(self, part: str, location: str, chat: str | Chat) -> None:
        start = f"{location}: the model is not shown the row's {part}, as"
        if part == "`tools`" and "tools" in self._config.chat_template_args:
            log.warning("%s the run's own tools take its place. data.ignore_columns=[tools] ends this warning.", start)
            return
        why = "the chat template has no place for it. Set model.chat_template to one that has"
        if isinstance(chat, str):
            why = "no chat template is applied to this text. Give the row messages, or use data.template"
        if part in ("`tools`", "`system`"):
            columns = "tools" if part == "`tools`" else "system, system_prompt"
            self.rows.report_doubt(f"{start} {why}; or else set data.ignore_columns=[{columns}].")
        elif part == "earlier tool calls":
            self.rows.report_doubt(f"{start} {why}; or else remove the calls from the rows.")
        else:  # an argument that is meant for another model's template
            log.warning("%s %s.", start, why)

    def _find_reply_header(self) -> str:
        """Returns the template's line that opens the assistant's turn. A prompt that has it is rendered already."""
        if not self._wraps_text:
            return ""
        apply = functools.partial(
            self._tokenizer.apply_chat_template, [{"role": "user", "content": "a"}], tokenize=False
        )
        try:
            arguments = self._config.chat_template_args
            closed = str(apply(add_generation_prompt=False, **arguments))
            opened = str(apply(add_generation_prompt=True, **arguments))
        except Exception as error:  # a template is a program, and may raise anything
            raise _refusal("A user's message", error) from error
        header = opened.removeprefix(closed).strip().partition("\n")[0] if opened.startswith(closed) else ""
        return header if any(token in header for token in self._tokenizer.get_added_vocab()) else ""

    def _encode(self, texts: list[str]) -> list[list[int]]:
        encoded = self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [self._with_one_bos(ids) for ids in encoded["input_ids"]]


def _plain_roles(chat: str | Chat) -> tuple[str, ...]:
    """Returns each message's role, or "" for a message that has more than a role and a content."""
    if isinstance(chat, str):
        return ()
    return tuple([message["role"] if len(message) == 2 else "" for message in chat])


def _refusal(location: str, error: Exception) -> InputError:
    return InputError(
        f"{location}: the model's chat template refuses it: {error}. "
        "Check the messages' roles and contents, data.system_prompt and data.chat_template_args."
    )
