"""Finds the images of a table's rows, puts them in their places in the prompt, and reads them when they are needed."""

import http.client
import io
import logging
import os
import re
import time
import urllib.request
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from grpo.config import DataConfig
from grpo.data.chats import IMAGE_KEYS
from grpo.data.parquet_files import StoredCell, StoredCells
from grpo.data.record import BadRow, Record, normalize_name, parse_cell
from grpo.data.table import Table
from grpo.errors import InputError, did_you_mean, shorten
from grpo.images import MARK, Image, images_in
from grpo.images.decoding import MAX_BYTES, BadImage, decoded_size, from_data_url, size_of
from grpo.types import Chat

log = logging.getLogger(__name__)

_COLUMNS = ("images", "image", "image_path", "image_url", "file_name")
_LOOKS_LIKE_ONE = re.compile(r"""^data:image/|\.(png|jpe?g|jfif|webp|gif|bmp|tiff?)\s*(["']\s*\]\s*)?(\?\S*)?$""", re.I)
_IN_BASE64 = ("iVBORw0KGgo", "/9j/")  # how a PNG and a JPEG begin
_IN_TEXT = "<image>"  # as verl, EasyR1 and LLaVA mark an image's place
_ROWS_LOOKED_AT, _ROWS_GLANCED_AT = 10_000, 100  # in the columns of the usual names, and in all others
_SIGNED_BYTES = 4096
_DECODED_PIXELS = 50_000_000  # at the start; of the other images, only the header and the end are read
_DOWNLOAD_SECONDS = 30


class ImageRef(NamedTuple):
    source: bytes | str  # the file's bytes, its absolute path, or its URL
    size: tuple[int, int] | None = None  # None for a URL
    signature: int = 0  # of a file's length and its two ends, which tells it from another of the same name


def candidates(config: DataConfig) -> set[str]:
    """Returns the names, in lower case, that the column of images may have."""
    return (
        {normalize_name(config.images)}
        if config.images
        else set(_COLUMNS) - {*map(normalize_name, config.ignore_columns)}
    )


class RowImages:
    def __init__(
        self, table: Table, config: DataConfig, label: str, can_see: Callable[[], bool], is_required: bool = False
    ) -> None:
        """Chooses the column. `can_see` says whether the model takes images, and is called only if that matters."""
        self._table, self._may_fetch, self._cells = table, config.fetch_images, StoredCells()
        self._pixels_left, self._has_warned = _DECODED_PIXELS, False
        ignored = {*map(normalize_name, config.ignore_columns)}
        names = table.spellings
        self.column = names.get(normalize_name(config.images or ""))
        if config.images and not self.column and is_required:
            cure = did_you_mean(config.images, table.names)
            raise InputError(f"data.images: {label} has no column {config.images}. {cure}")
        usual = (names[name] for name in _COLUMNS if name in names and name not in ignored)
        with_images = (name for name in usual if _holds_images(name, self._some_records(_ROWS_LOOKED_AT)))
        if not self.column and (found := next(with_images, None)):
            if not can_see():
                message = "%s: the model takes no images, so it is not shown `%s`. Set data.ignore_columns=[%s]."
                log.warning(message, label, found, found)
                return
            self.column = found
        self._warn_of_others([n for key, n in names.items() if key not in ignored and n != self.column], label, can_see)

    def _warn_of_others(self, names: list[str], label: str, can_see: Callable[[], bool]) -> None:
        records = list(self._some_records(_ROWS_GLANCED_AT))  # once for all columns, as each look-up decompresses
        unseen = [name for name in names if _holds_images(name, records)]
        unseen = unseen or [
            name for name in names if not self.column and normalize_name(name).startswith(("image", "img"))
        ]
        if unseen and can_see():
            log.warning(
                "%s: the model is not shown `%s`. If that has images, set data.images=%s, with all of a row's in that "
                "one column; else set data.ignore_columns=[%s].",
                *(label, "`, `".join(unseen), unseen[0], ", ".join(unseen)),
            )

    def cell(self, record: Record) -> Any:
        """Returns the row's value in the column of images, from the disk if it was left there."""
        return self.read(record.get(self.column or ""))

    def read(self, value: Any) -> Any:
        return self._cells.read(value) if isinstance(value, StoredCell) else value

    def place(self, content: str | Chat, cell: Any, row: int) -> str | Chat:
        """Returns the prompt with an `ImageRef` for each image: at an empty image part or `<image>`, or else first."""
        given = self._listed(cell)
        if not given and not images_in(content):
            if self.column and _IN_TEXT in str(content):
                raise BadRow(f"has {_IN_TEXT} in its prompt, but nothing in `{self.column}`. Fill it in")
            return content
        chat: Chat = [{"role": "user", "content": content}] if isinstance(content, str) else content
        chat = list(map(_with_marks, chat)) if given and None not in images_in(chat) else list(chat)
        places = images_in(chat).count(None)
        if not places and not images_in(chat):
            first = next((index for index, message in enumerate(chat) if message["role"] == "user"), -1)
            chat[first] = chat[first] | {"content": MARK * len(given) + chat[first]["content"], "images": given}
        elif places and places != len(given):
            has = f"`{self.column}` has {len(given)}" if self.column else "no column has any (data.images)"
            raise BadRow(f"its prompt has places for {places} image{'s' * (places > 1)}, but {has}. Make them agree")
        elif given and not places and not self._has_warned:
            self._has_warned = True
            message = "%s: its messages have images of their own, so the model is not shown those of `%s` too."
            log.warning(message, self._table.location(row), self.column)
        left, folder = iter(given), self._table.path_of(row).parent
        return _mapped(chat, lambda value: self._checked(next(left) if value is None else value, folder))

    def load(self, content: str | Chat) -> str | Chat:
        """Returns the prompt with its images in place of the references to them."""
        return content if isinstance(content, str) else _mapped(content, _load)

    def _some_records(self, count: int) -> Iterator[Record]:
        records = self._table.records
        return map(records.__getitem__, range(0, len(records), len(records) // count + 1))

    def _listed(self, cell: Any) -> list[Any]:
        if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")) and cell.rstrip().endswith(("]", "}")):
            cell = parse_cell(cell, self.column or "")
        values = cell if isinstance(cell, list) else [cell]
        return [one for one in values if one == one and _source_of(one) not in (None, "")]  # NaN is pandas' None

    def _checked(self, value: Any, folder: Path) -> ImageRef:
        source = _source_of(value)
        if not isinstance(source, bytes | str):
            raise BadRow(f"has {shorten(repr(value), 60)} for an image. Give its path, its bytes or a data URL")
        try:
            if isinstance(source, str) and source.startswith("data:"):
                source = from_data_url(source).data
            elif isinstance(source, str) and source.lower().startswith(("http://", "https://")):
                if not self._may_fetch:
                    raise BadImage("is a URL. Download it and give its path, or set data.fetch_images=true")
                return ImageRef(source)
            elif isinstance(source, str) and source.startswith(_IN_BASE64):
                source = from_data_url(f",{source}").data
            elif isinstance(source, str):
                source = _found(source, folder)
            with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file:
                ref = ImageRef(source, size := size_of(file), _signature(file))
            if self._pixels_left > 0:
                self._pixels_left -= max(size[0] * size[1], _DECODED_PIXELS // 500)
                decoded_size(_load(ref))
            return ref
        except (BadImage, OSError, ValueError) as error:
            raise _bad_row(source, error) from None


def _holds_images(name: str, records: Iterable[Record]) -> bool:
    values = (record.get(name) for record in records)
    looks = [_looks_like_an_image(v) for v in values if v == v and _source_of(v) not in (None, "", [], "[]")]
    return 2 * sum(looks) > len(looks)


def _signature(file: BinaryIO) -> int:
    file.seek(max((length := file.seek(0, os.SEEK_END)) - _SIGNED_BYTES, 0))
    end = file.read()
    file.seek(0)
    return zlib.crc32(b"%d" % length + file.read(_SIGNED_BYTES) + end)


def _source_of(value: Any) -> Any:
    """Looks inside the Hub's image struct, and the objects of verl and of OpenAI's API."""
    while isinstance(value, dict) and (keys := [key for key in IMAGE_KEYS if key in value]):
        value = next(filter(None, map(value.get, keys)), None)
    return value.strip() if isinstance(value, str) else value


def _looks_like_an_image(value: Any) -> bool:
    if isinstance(value := _source_of(value), list):
        return any(map(_looks_like_an_image, value))
    if isinstance(value, str):
        return value.startswith(_IN_BASE64) or bool(
            _LOOKS_LIKE_ONE.search(value[:20]) or _LOOKS_LIKE_ONE.search(value[-500:])
        )
    return isinstance(value, bytes | StoredCell)


def _with_marks(message: dict[str, Any]) -> dict[str, Any]:
    if "images" in message or message["role"] == "system" or _IN_TEXT not in (text := message["content"]):
        return message
    return message | {
        "content": text.replace(MARK, "").replace(_IN_TEXT, MARK),
        "images": [None] * text.count(_IN_TEXT),
    }


def _mapped(chat: Chat, change: Callable[[Any], Any]) -> Chat:
    return [m | {"images": list(map(change, m["images"]))} if images_in([m]) else m for m in chat]


def _found(name: str, folder: Path) -> str:
    """Returns the absolute path. A relative one counts from the data file's folder, or else from the working one."""
    path = Path(name.removeprefix("file://")).expanduser()
    for candidate in (folder / path, path, folder / name.replace("\\", "/")):
        if candidate.is_file():
            return str(candidate.absolute())
    raise BadImage(f"is missing{f' from {folder}' * (not path.is_absolute())}. Correct its path, or remove the row")


def _load(ref: ImageRef) -> Image:
    if isinstance(source := ref.source, bytes):
        return Image(source)
    try:
        if ref.size:
            with Path(source).open("rb") as file:
                return Image(file.read(MAX_BYTES + 1))
        data, deadline = bytearray(), time.monotonic() + _DOWNLOAD_SECONDS
        with urllib.request.urlopen(source, timeout=_DOWNLOAD_SECONDS) as reply:
            while len(data) <= MAX_BYTES and (piece := reply.read1(1 << 20)):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"it takes over {_DOWNLOAD_SECONDS} s")
                data += piece
        return Image(bytes(data))
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise _bad_row(source, error) from None


def _bad_row(source: bytes | str, error: Exception) -> BadRow:
    name = f"the image {shorten(source, 120)}" if isinstance(source, str) else "an image"
    return BadRow(error.about(name) if isinstance(error, BadImage) else f"{name} can't be read ({error}). Check it")
