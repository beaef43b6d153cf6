"""Reads a warm start's demonstrations, and makes training samples in which only the assistant's turns have a loss."""

import hashlib
import logging
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

from grpo.config import DataConfig
from grpo.data.chats import read_whole_chat
from grpo.data.images import RowImages, candidates
from grpo.data.loss_flags import check_parts, is_false, is_learned
from grpo.data.parquet_files import StoredCell
from grpo.data.record import BadRow, Record, parse_cell, without_nulls
from grpo.data.rendering import Encoder, one_bos, render, with_system
from grpo.data.sources import DataSource, find_files
from grpo.data.stored_cells import RowStore
from grpo.data.table import Table
from grpo.data.tool_messages import wrapped
from grpo.errors import InputError
from grpo.images import images_in
from grpo.media import BadMedia, ModelInput
from grpo.types import Chat, Tokenizer, TrainingSample, shared_length

log = logging.getLogger(__name__)

_CHATS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "question", "instruction", "problem")
_COMPLETIONS = ("completion", "response", "output", "solution", "answer")
_ROLES = ("user", "assistant")
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']""")  # in a cell of text
_MARK = "grpo0end0of0context"


class _Row(NamedTuple):
    chat: Chat
    tools: Any
    learned: list[int]  # the numbers of the messages that have a loss


class Demonstrations:
    """Holds the checked rows of warm_start.data, and makes training samples of each when it is asked for."""

    def __init__(
        self,
        path: str,
        config: DataConfig | None = None,
        can_see: Callable[[], bool] = lambda: True,
        is_evaluated: Callable[[Chat], bool] = lambda _: False,
        store: RowStore | None = None,
    ) -> None:
        """Reads and checks the rows. This needs no tokenizer, so its errors come at once."""
        config = config or DataConfig()
        paths, self.name = find_files(DataSource("warm_start", path, None, None))
        self._table = Table(paths, {*_CHATS, *_PROMPTS, *_COMPLETIONS}, None, candidates(config), can_see, store)
        self._images = RowImages(self._table, config, self.name, can_see)
        self.has_images = bool(self._images.column)
        self._names = self._table.spellings
        self._columns = self._choose_columns()
        self._digest = hashlib.sha256()
        self._unlearned = 0
        self._is_evaluated = is_evaluated
        self._evaluated: set[int] = set()  # the rows that are left out, as their prompts are evaluated on
        self._table.check_rows(self._check_row)
        if self._unlearned == len(self):
            raise InputError(
                f"warm_start.data: {self.name} marks every reply as not to be learned. Give some weight 1."
            )
        self.fingerprint = self._digest.hexdigest()
        columns = "` and `".join(self._columns)
        log.info("Warm start: %s demonstrations from %s, in `%s`.", f"{len(self):,}", self.name, columns)
        if self._unlearned:
            log.info("%s of them are marked as not to be learned, and are left out.", f"{self._unlearned:,}")
        if len(self._evaluated) == len(self):
            log.warning("Every prompt of %s is evaluated on, so the score is that of the training set.", self.name)
            self._evaluated.clear()
        if self._evaluated:
            message = "Leaving %s of them out, as an evaluation set has their prompts (the first: %s)."
            log.info(message, f"{len(self._evaluated):,}", self.location(min(self._evaluated)))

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

    def _check_row(self, row: int, record: Record) -> None:
        """Checks a row, and adds it to the fingerprint. Checkpoints store that, so what is hashed must not change."""
        chat, tools, learned = self._read(record)
        self._unlearned += not learned
        self._digest.update(ascii((chat, tools)).encode())
        if self._images.column or images_in(chat):
            self.has_images = True
            cell = record.get(self._images.column or "")
            if not isinstance(cell, StoredCell):
                self._digest.update(ascii(cell).encode())
        elif self._is_evaluated(chat):
            self._evaluated.add(row)

    def __len__(self) -> int:
        return len(self._table.records)

    def location(self, row: int) -> str:
        return self._table.location(row)

    def stored_cells(self) -> Iterator[StoredCell]:
        """Yields the images that were left in Parquet files."""
        return self._table.stored_cells(range(len(self)))

    def samples(self, row: int, encoder: Encoder, config: DataConfig) -> list[TrainingSample]:
        """Returns a row's samples: one, unless the chat template rewrites earlier turns."""
        if row in self._evaluated:
            return []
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
        chat, tools, learned = self._read(record)
        with_references = self._images.place(chat, self._images.cell(record), row)
        chat = cast(Chat, self._images.load(with_references))
        own_messages = len(chat)
        chat = with_system(list(map(_with_wrapped_calls, chat)), config.system_prompt)
        turns = [index + len(chat) - own_messages for index in learned]
        arguments = _template_arguments(tools, config.chat_template_args)
        stops = re.compile("|".join(re.escape(str(tokenizer.decode([token]))) for token in sorted(encoder.stop_ids)))
        samples: list[TrainingSample] = []
        for turn in turns:
            if tokenizer.chat_template and config.use_chat_template:
                context, text = self._rendered(row, tokenizer, chat[: turn + 1], arguments)
            elif _calls_a_tool(chat[: turn + 1]):
                raise BadRow("calls a tool, which only a chat template can write. Set model.chat_template to one")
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
        if _calls_a_tool(chat) and "tool_calls" not in str(tokenizer.chat_template):
            raise InputError(
                f"{self.location(row)}: calls a tool, which the model's chat template would leave out. "
                "Set model.chat_template to one that writes calls."
            )
        return context, text

    def _read(self, record: Record) -> _Row:
        given = [self._messages(record, column, role) for column, role in zip(self._columns, _ROLES, strict=False)]
        messages = [message for of_column in given for message in of_column]
        for message in messages:
            check_parts(message)
        more = self._cell(record, "input")
        if more and len(self._columns) == 2:  # as in Alpaca
            messages[0] = messages[0] | {"content": f"{messages[0]['content']}\n\n{more}"}
        messages = [*self._history(record), *messages]
        system = self._cell(record, "system")
        if system and isinstance(system, str):
            messages.insert(0, {"role": "system", "content": system})
        chat = read_whole_chat(messages, self._columns[0])

        first_learned = 1
        if len(given) == 2 and len(given[0]) > 1:  # an assistant's turns among the prompt's messages are only context
            first_learned = len(read_whole_chat(messages[: -len(given[1])], self._columns[0]))
        turns = [index for index in range(first_learned, len(chat)) if chat[index]["role"] == "assistant"]
        if not turns:
            raise BadRow("has no turn of the assistant to learn from. Add one, or remove the row")
        learned = [] if self._is_rejected(record) else [index for index in turns if is_learned(chat[index])]
        return _Row(without_nulls(chat), without_nulls(self._tools(record)), learned)

    def _messages(self, record: Record, column: str, role: str) -> list[Any]:
        """Returns a cell's messages. Plain text is one message, with this role."""
        value = record.get(column)
        if isinstance(value, str) and (len(self._columns) == 1 or _MESSAGES.match(value)):
            value = parse_cell(value, column)
        if value in (None, "", []):
            raise BadRow(f"`{column}` is empty. Fill it in, or remove the row")
        return value if isinstance(value, list) else [{"role": role, "content": str(value)}]

    def _history(self, record: Record) -> Chat:
        """Returns the earlier turns, which LLaMA-Factory's Alpaca layout has as pairs of texts."""
        history = self._cell(record, "history")
        if not history or len(self._columns) == 1:
            return []
        pairs = parse_cell(history, "history") if isinstance(history, str) else history
        if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            raise BadRow('`history` is no list of pairs. Make it like [["question", "reply"]], or rename the column')
        return [{"role": role, "content": text} for pair in pairs for role, text in zip(_ROLES, pair, strict=True)]

    def _tools(self, record: Record) -> Any:
        for name in ("tools", "functions"):  # the latter is OpenAI's older name
            if tools := self._cell(record, name):
                return parse_cell(tools, name) if isinstance(tools, str) else tools
        return None

    def _is_rejected(self, record: Record) -> bool:
        """Says whether the whole row has no weight, or is a bad example, as in the data of KTO."""
        marks = [self._cell(record, "weight"), self._cell(record, "kto_tag")]
        has_trls_layout = self._columns[-1] == self._names.get("completion")
        is_undesirable = str(self._cell(record, "label")).lower() == "false"  # a label of 0 may be a class
        return any(map(is_false, marks)) or (has_trls_layout and is_undesirable)

    def _cell(self, record: Record, name: str) -> Any:
        return record.get(self._names.get(name, ""))


def _calls_a_tool(chat: Chat) -> bool:
    return any(message.get("tool_calls") for message in chat)


def _with_wrapped_calls(message: dict[str, Any]) -> dict[str, Any]:
    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(wrapped, calls))} if isinstance(calls, list) else message


def _template_arguments(tools: Any, of_the_run: dict[str, Any]) -> dict[str, Any]:
    """Returns the run's arguments. The row's tools replace the run's, unless the run has every one of them."""
    own = [wrapped(tool) for tool in (tools if isinstance(tools, list) else [tools])] if tools else []
    is_covered = "tools" in of_the_run and _names_of(own) <= _names_of(of_the_run["tools"] or [])
    return of_the_run if is_covered or not own else of_the_run | {"tools": own}


def _names_of(tools: list[Any]) -> set[str]:
    names = set()
    for tool in tools:
        match wrapped(tool):
            case {"function": {"name": str(name)}}:
                names.add(name)
    return names


def _add_turn(samples: list[TrainingSample], whole: ModelInput, start: int) -> None:
    """Adds a turn whose own tokens are `whole[start:]`. It extends the last sample if its context begins with that."""
    mask: list[bool] = []
    if samples:
        earlier = samples[-1].model_input.comparable
        if len(earlier) <= start and whole.comparable[: len(earlier)] == earlier:
            mask = samples.pop().loss_mask
    mask = mask + [False] * (start - len(mask)) + [True] * (len(whole) - start)
    samples.append(TrainingSample(whole.token_ids, mask, temperature=1.0, media=whole.media))
