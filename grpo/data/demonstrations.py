"""Reads a warm start's demonstrations, and makes training samples in which only the assistant's turns have a loss."""

import hashlib
import logging
import re
from collections.abc import Callable
from typing import Any, cast

from grpo.config import DataConfig
from grpo.data.chats import read_chat
from grpo.data.images import RowImages, candidates
from grpo.data.parquet_files import StoredCell
from grpo.data.record import BadRow, Record, parse_cell, without_nulls
from grpo.data.rendering import Encoder, one_bos, render, with_system
from grpo.data.sources import DataSource, find_files
from grpo.data.table import Table
from grpo.errors import InputError
from grpo.images import images_in
from grpo.media import BadMedia, ModelInput
from grpo.types import Chat, Tokenizer, TrainingSample, shared_length

log = logging.getLogger(__name__)

_CHATS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "question", "instruction", "problem")
_COMPLETIONS = ("completion", "response", "output", "solution", "answer")
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']""")  # in a cell of text
_MARK = "grpo0end0of0context"


class Demonstrations:
    """Holds the checked rows of warm_start.data, and makes training samples of each when it is asked for."""

    def __init__(self, path: str, config: DataConfig | None = None, can_see: Callable[[], bool] = lambda: True) -> None:
        """Reads and checks the rows. This needs no tokenizer, so its errors come at once."""
        config = config or DataConfig()
        paths, self.name = find_files(DataSource("warm_start", path, None, None))
        self._table = Table(paths, {*_CHATS, *_PROMPTS, *_COMPLETIONS}, None, candidates(config), can_see)
        self._images = RowImages(self._table, config, self.name, can_see)
        self.has_images = bool(self._images.column)
        self._names = self._table.spellings
        self._columns = self._choose_columns()
        self._digest = hashlib.sha256()
        self._table.check_rows(self._check_row)
        self.fingerprint = self._digest.hexdigest()
        columns = "` and `".join(self._columns)
        log.info("Warm start: %s demonstrations from %s, in `%s`.", f"{len(self):,}", self.name, columns)

    def _choose_columns(self) -> list[str]:
        """Returns the column of whole chats, or else those of the prompts and of the completions."""

        def first_of(wanted: tuple[str, ...]) -> str | None:
            return next((self._names[name] for name in wanted if name in self._names), None)

        if chats := first_of(_CHATS):
            return [chats]
        prompts = first_of(_PROMPTS)
        completions = first_of(_COMPLETIONS)
        if prompts and completions:
            return [prompts, completions]
        raise InputError(
            f"warm_start.data: {self.name} has {', '.join(self._table.names) or 'no rows'}. "
            "Give it the column `messages`, or `prompt` and `completion`."
        )

    def _check_row(self, _: int, record: Record) -> None:
        """Checks a row, and adds it to the fingerprint. Checkpoints store that, so what is hashed must not change."""
        chat, tools = self._read(record)
        self._digest.update(ascii((chat, tools)).encode())
        if self._images.column or images_in(chat):
            self.has_images = True
            cell = record.get(self._images.column or "")
            if not isinstance(cell, StoredCell):
                self._digest.update(ascii(cell).encode())

    def __len__(self) -> int:
        return len(self._table.records)

    def location(self, row: int) -> str:
        return self._table.location(row)

    def samples(self, row: int, encoder: Encoder, config: DataConfig) -> list[TrainingSample]:
        """Returns a row's samples: one, unless the chat template rewrites earlier turns."""
        try:
            return self._samples(row, encoder, config)
        except (BadRow, BadMedia) as problem:
            raise InputError(f"{self.location(row)}: {problem}.") from None

    def _samples(self, row: int, encoder: Encoder, config: DataConfig) -> list[TrainingSample]:
        tokenizer = encoder.tokenizer
        with_bos = one_bos(tokenizer)

        def plain(text: str) -> list[int]:
            return with_bos(tokenizer.encode(text, add_special_tokens=False, verbose=False))

        record = self._table.records[row]
        chat, tools = self._read(record)
        with_references = self._images.place(chat, self._images.cell(record), row)
        chat = cast(Chat, self._images.load(with_references))
        chat = with_system(chat, config.system_prompt)
        own_arguments = {"tools": tools} if tools else {}
        arguments = own_arguments | config.chat_template_args
        stops = re.compile("|".join(re.escape(str(tokenizer.decode([token]))) for token in sorted(encoder.stop_ids)))
        turns = [index for index, message in enumerate(chat) if index > 0 and message["role"] == "assistant"]
        samples: list[TrainingSample] = []
        for turn in turns:
            if tokenizer.chat_template and config.use_chat_template:
                context, text = self._rendered(row, tokenizer, chat[: turn + 1], arguments)
            else:
                context = "\n\n".join(message["content"] for message in chat[:turn])
                text = context + chat[turn]["content"]
            stop = stops.search(text, shared_length(context, text))
            text = text[: stop.end()] if stop else text + str(tokenizer.eos_token)
            before = encoder.encode(context, chat[:turn], plain)
            whole = encoder.encode(text, chat[:turn], plain)
            start = max(shared_length(before.comparable, whole.comparable), 1)
            _add_turn(samples, whole, start)
        return samples

    def _rendered(self, row: int, tokenizer: Tokenizer, chat: Chat, arguments: dict[str, Any]) -> tuple[str, str]:
        """Returns the text before the last turn, as the model would be given it, and that with the turn."""

        def both(messages: Chat) -> tuple[str, str]:
            return render(tokenizer, messages[:-1], arguments), render(tokenizer, messages, arguments, is_whole=True)

        try:
            context, text = both(chat)
            if not text.startswith(context):  # Mistral's moves the system prompt, for one. So the turn is cut out.
                marked = chat[-2] | {"content": chat[-2]["content"] + _MARK}
                marked_context, marked_text = both([*chat[:-2], marked, chat[-1]])
                head, _, context_tail = marked_context.partition(_MARK)
                _, _, text_tail = marked_text.partition(_MARK)
                context = head + context_tail
                text = head + text_tail
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(f"{self.location(row)}: the model's chat template refuses it: {error}.") from error
        if chat[-1].get("tool_calls") and "tool_calls" not in str(tokenizer.chat_template):
            raise InputError(
                f"{self.location(row)}: calls a tool, which the model's chat template would leave out. "
                "Set model.chat_template to one that writes calls."
            )
        return context, text

    def _read(self, record: Record) -> tuple[Chat, Any]:
        """Returns a row's messages and its tools."""
        messages: list[Any] = []
        for column, role in zip(self._columns, ("user", "assistant"), strict=False):
            value = record.get(column)
            if isinstance(value, str) and (len(self._columns) == 1 or _MESSAGES.match(value)):
                value = parse_cell(value, column)
            if value in (None, "", []):
                raise BadRow(f"`{column}` is empty. Fill it in, or remove the row")
            messages += value if isinstance(value, list) else [{"role": role, "content": str(value)}]
        more = self._cell(record, "input")
        if more and len(self._columns) == 2:  # as in Alpaca
            messages[0] = messages[0] | {"content": f"{messages[0]['content']}\n\n{more}"}
        system = self._cell(record, "system")
        if system and isinstance(system, str):
            messages.insert(0, {"role": "system", "content": system})
        asked, replies = read_chat(messages, self._columns[0])
        chat = asked + replies
        if not any(message["role"] == "assistant" for message in chat[1:]):
            raise BadRow("has no turn of the assistant to learn from. Add one, or remove the row")
        tools = self._cell(record, "tools")
        if tools and isinstance(tools, str):
            tools = parse_cell(tools, "tools")
        return without_nulls(chat), without_nulls(tools)

    def _cell(self, record: Record, name: str) -> Any:
        return record.get(self._names.get(name, ""))


def _add_turn(samples: list[TrainingSample], whole: ModelInput, start: int) -> None:
    """Adds a turn whose own tokens are `whole[start:]`. It extends the last sample if its context begins with that."""
    mask: list[bool] = []
    if samples:
        earlier = samples[-1].model_input.comparable
        if len(earlier) <= start and whole.comparable[: len(earlier)] == earlier:
            mask = samples.pop().loss_mask
    mask = mask + [False] * (start - len(mask)) + [True] * (len(whole) - start)
    samples.append(TrainingSample(whole.token_ids, mask, temperature=1.0, media=whole.media))
