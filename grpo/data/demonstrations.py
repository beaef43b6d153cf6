"""Reads a warm start's demonstrations, and makes training samples in which only the assistant's turns have a loss."""

import hashlib
import logging
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from grpo.config import DataConfig
from grpo.data.chats import read_chat
from grpo.data.images import RowImages, candidates
from grpo.data.parquet_files import StoredCell
from grpo.data.record import BadRow, Record, parse_cell, without_nulls
from grpo.data.rendering import one_bos, render, with_system
from grpo.data.sources import DataSource, find_files
from grpo.data.table import Table
from grpo.errors import InputError
from grpo.images import images_in
from grpo.images.decoding import BadImage
from grpo.types import Chat, Tokenizer, TrainingSample, shared_length

if TYPE_CHECKING:
    from grpo.model.vision import Vision

log = logging.getLogger(__name__)

_CHATS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "question", "instruction", "problem")
_COMPLETIONS = ("completion", "response", "output", "solution", "answer")
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']""")  # in a cell of text
_MARK = "grpo0end0of0context"


class Demonstrations:
    def __init__(self, path: str, config: DataConfig | None = None, can_see: Callable[[], bool] = lambda: True) -> None:
        """Reads and checks the rows. This needs no tokenizer, so its errors come at once."""
        config = config or DataConfig()
        paths, self.name = find_files(DataSource("warm_start", path, None, None))
        self._table = table = Table(paths, {*_CHATS, *_PROMPTS, *_COMPLETIONS}, None, candidates(config), can_see)
        self._images = RowImages(table, config, self.name, can_see)
        self.has_images = bool(self._images.column)
        self._names = names = table.spellings
        whole, *pair = ([names[n] for n in wanted if n in names][:1] for wanted in (_CHATS, _PROMPTS, _COMPLETIONS))
        self._columns = whole or (pair[0] + pair[1] if all(pair) else [])
        if not self._columns:
            raise InputError(
                f"warm_start.data: {self.name} has {', '.join(table.names) or 'no rows'}. "
                "Give it the column `messages`, or `prompt` and `completion`."
            )
        self._digest = hashlib.sha256()
        table.check_rows(self._check_row)
        self.fingerprint, columns = self._digest.hexdigest(), "` and `".join(self._columns)
        log.info("Warm start: %s demonstrations from %s, in `%s`.", f"{len(self):,}", self.name, columns)

    def _check_row(self, _: int, record: Record) -> None:
        self._digest.update(ascii(read := self._read(record)).encode())
        if self._images.column or images_in(read[0]):
            self.has_images, cell = True, record.get(self._images.column or "")
            self._digest.update(b"" if isinstance(cell, StoredCell) else ascii(cell).encode())

    def __len__(self) -> int:
        return len(self._table.records)

    def location(self, row: int) -> str:
        return self._table.location(row)

    def samples(
        self,
        row: int,
        tokenizer: Tokenizer,
        stop_ids: frozenset[int],
        config: DataConfig,
        vision: "Vision | None" = None,
    ) -> list[TrainingSample]:
        """Returns a row's samples: one, unless the chat template rewrites earlier turns."""
        try:
            return self._samples(row, tokenizer, stop_ids, config, vision)
        except (BadRow, BadImage) as problem:
            raise InputError(f"{self.location(row)}: {problem}.") from None

    def _samples(
        self, row: int, tokenizer: Tokenizer, stop_ids: frozenset[int], config: DataConfig, vision: "Vision | None"
    ) -> list[TrainingSample]:
        with_bos = one_bos(tokenizer)

        def plain(text: str) -> list[int]:
            return with_bos(tokenizer.encode(text, add_special_tokens=False, verbose=False))

        def encode(text: str, turn: int) -> list[int]:
            return vision.tokenize(text, images_in(chat[:turn]), plain) if vision else plain(text)

        chat, tools = self._read(record := self._table.records[row])
        chat = cast(Chat, self._images.load(self._images.place(chat, self._images.cell(record), row)))
        chat = with_system(chat, config.system_prompt)
        arguments = ({"tools": tools} if tools else {}) | config.chat_template_args
        stops = re.compile("|".join(re.escape(str(tokenizer.decode([token]))) for token in sorted(stop_ids)))
        rows: list[tuple[list[int], list[bool]]] = []
        for turn in (index for index, message in enumerate(chat) if index and message["role"] == "assistant"):
            if tokenizer.chat_template and config.use_chat_template:
                context, text = self._rendered(row, tokenizer, chat[: turn + 1], arguments)
            else:
                context = "\n\n".join(message["content"] for message in chat[:turn])
                text = context + chat[turn]["content"]
            stop = stops.search(text, shared_length(context, text))
            ids = encode(text[: stop.end()] if stop else text + str(tokenizer.eos_token), turn)
            start = max(shared_length(encode(context, turn), ids), 1)
            mask = (
                rows.pop()[1] if rows and len(rows[-1][0]) <= start and ids[: len(rows[-1][0])] == rows[-1][0] else []
            )
            rows.append((ids, mask + [False] * (start - len(mask)) + [True] * (len(ids) - start)))
        return [TrainingSample(ids, mask, temperature=1.0) for ids, mask in rows]

    def _rendered(self, row: int, tokenizer: Tokenizer, chat: Chat, arguments: dict[str, Any]) -> tuple[str, str]:
        """Returns the text before the last turn, as the model would be given it, and that with the turn."""

        def both(messages: Chat) -> tuple[str, str]:
            return render(tokenizer, messages[:-1], arguments), render(tokenizer, messages, arguments, is_whole=True)

        try:
            context, text = both(chat)
            if not text.startswith(context):  # Mistral's moves the system prompt, for one. So the turn is cut out.
                marked = both([*chat[:-2], chat[-2] | {"content": chat[-2]["content"] + _MARK}, chat[-1]])
                (head, _, tail), (_, _, rest) = (one.partition(_MARK) for one in marked)
                context, text = head + tail, head + rest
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
        if len(self._columns) == 2 and (more := record.get(self._names.get("input", ""))):  # as in Alpaca
            messages[0] = messages[0] | {"content": f"{messages[0]['content']}\n\n{more}"}
        if isinstance(system := record.get(self._names.get("system", "")), str) and system:
            messages.insert(0, {"role": "system", "content": system})
        asked, replies = read_chat(messages, self._columns[0])
        if not any(message["role"] == "assistant" for message in (asked + replies)[1:]):
            raise BadRow("has no turn of the assistant to learn from. Add one, or remove the row")
        tools = record.get(self._names.get("tools", ""))
        tools = parse_cell(tools, "tools") if tools and isinstance(tools, str) else tools
        return without_nulls(asked + replies), without_nulls(tools)
