"""Finds the images of a table's rows, puts them in their places in the prompt, and reads them when they are needed."""

import io
import logging
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from grpo.config import DataConfig
from grpo.data.chats import IMAGE_KEYS
from grpo.data.doubts import OnDoubt, refuse
from grpo.data.parquet_files import AFTER_A_CHANGE, StoredCell
from grpo.data.record import BadRow, Record, is_empty, normalize_name, parse_cell
from grpo.data.table import Table
from grpo.errors import InputError, RunError, did_you_mean, shorten
from grpo.http_client import HttpClient, HttpError
from grpo.images import MARK, Image, images_in
from grpo.images.decoding import FILE_STARTS, MAX_BYTES, BadImage, decoded_size, from_data_url, size_of
from grpo.supervisor.process import run_to_completion
from grpo.types import Chat

log = logging.getLogger(__name__)

_COLUMNS = ("images", "image", "image_path", "image_url", "file_name")
_LOOKS_LIKE_ONE = re.compile(r"""^data:image/|\.(png|jpe?g|jfif|webp|gif|bmp|tiff?)\s*(["']\s*\]\s*)?(\?\S*)?$""", re.I)
_OF_ANOTHER_TYPE = re.compile(
    r"""\.(p[bgpnf]m|pam|avif|hei[cf]|jp2|j2k|jxl|svg|tga|ico|pcx|psd|exr|hdr|dds|eps|dcm|dng|nii)["'\]\s]*$""", re.I
)
_SOUNDS_LIKE_ONE = re.compile(
    r"(?:.*[_ ])?(?:image|img|picture|pic|photo|figure|diagram|screenshot)s?"
    r"(?:[_ ]?(?:\d+|[a-d]|id|path|url|uri|link|file|filename|name|bytes|data|base64|b64)s?)?"
)
_NAMES_A_FILE = re.compile(r"(?:path|url|name)s?$")
_IN_BASE64 = ("iVBORw0KGgo", "/9j/")  # how a PNG and a JPEG begin
IMAGE_PLACE = "<image>"  # as verl, EasyR1 and LLaVA mark an image's place
_ROWS_LOOKED_AT = 10_000  # to tell whether a column with one of the usual names holds images
_ROWS_GLANCED_AT = 100  # to tell the same of any other column
_SIGNED_BYTES = 4096
_DECODED_PIXELS = 50_000_000  # at the start; of the other images, only the header and the end are read
_MOST_DECODED_IMAGES = 500  # at the start, however small they are
_DOWNLOAD_SECONDS = 30


class ImageRef(NamedTuple):
    """Says where a checked image is, so that it is read only when its row is used."""

    source: bytes | str  # the file's bytes, its absolute path, or its URL
    size: tuple[int, int] | None = None  # None for a URL
    signature: int = 0  # of a file's length and its two ends, which tells it from another of the same name
    written: int = 0  # when a file was last written, in nanoseconds


def image_key(ref: ImageRef, is_exact: bool) -> object:
    """Returns a value that is equal for images with equal bytes. Unless it `is_exact`, others may have it too."""
    if not ref.size:
        return ref.source
    return _load(ref).key if is_exact else (ref.size, ref.signature)


def candidates(config: DataConfig) -> set[str]:
    """Returns the names, in lower case, that the column of images may have."""
    if config.images:
        return {normalize_name(config.images)}
    return set(_COLUMNS) - set(map(normalize_name, config.ignore_columns))


class RowImages:
    """Knows a table's column of images, and puts each row's images into that row's prompt."""

    def __init__(
        self,
        table: Table,
        config: DataConfig,
        label: str,
        can_see: Callable[[], bool],
        is_required: bool = False,
        on_doubt: OnDoubt = refuse,
    ) -> None:
        """Chooses the column. `can_see` says whether the model takes images, and is called only if that matters."""
        self._table = table
        self._may_fetch = config.fetch_images
        self._cells = table.store.cells
        self._pixels_left = _DECODED_PIXELS
        self._on_doubt = on_doubt
        self._has_doubted = False
        ignored = set(map(normalize_name, config.ignore_columns))
        names = table.spellings
        self.column = names.get(normalize_name(config.images or ""))
        if config.images and not self.column and is_required:
            cure = did_you_mean(config.images, table.names)
            raise InputError(f"data.images: {label} has no column {config.images}. {cure}")
        if not self.column:
            usual = [names[name] for name in _COLUMNS if name in names and name not in ignored]
            found = self._first_with_images(usual)
            self.column = found if found and can_see() else None
        others = [name for key, name in names.items() if key not in ignored and name != self.column]
        self._report_unseen(others, label, can_see)

    def _first_with_images(self, names: list[str]) -> str | None:
        return next((name for name in names if _holds_images(name, self._some_records(_ROWS_LOOKED_AT))), None)

    def _report_unseen(self, names: list[str], label: str, can_see: Callable[[], bool]) -> None:
        """Doubts each of these columns that may hold images, since the model would have to answer without them."""
        by_name = [name for name in names if _SOUNDS_LIKE_ONE.fullmatch(normalize_name(name))]
        by_name += [name for name in names if normalize_name(name) == "file_name"]
        values = self._filled_values(names, _ROWS_GLANCED_AT) | self._filled_values(by_name, _ROWS_LOOKED_AT)
        by_value = [name for name in names if _mostly(_may_be_an_image, values[name])]
        if self.column:  # beside the images, many data sets say where each came from
            origins = [name for name in by_value if _NAMES_A_FILE.search(normalize_name(name))]
            if origins:
                log.warning("%s: the model is shown `%s`, and not `%s`.", label, self.column, "`, `".join(origins))
            unseen = [name for name in by_value if name not in origins]
        else:
            unseen = by_value + [name for name in by_name if values[name] and normalize_name(name) != "file_name"]
        if not unseen:
            return
        if can_see():
            cure = f"If that has images, set data.images={unseen[0]}, with all of a row's in that one column"
        else:
            unseen = [name for name in unseen if name in by_name and name in by_value]
            cure = "It takes no images. Set model.name to a vision-language model"
        if unseen:
            listed = ", ".join(dict.fromkeys(unseen))
            self._on_doubt(
                f"{label}: the model is not shown {listed}. {cure}; else set data.ignore_columns=[{listed}]."
            )

    def _filled_values(self, names: list[str], rows: int) -> dict[str, list[Any]]:
        """Returns the columns' first few values that are not empty, from about that many rows all over the table."""
        values: dict[str, list[Any]] = {name: [] for name in names}
        for record in self._some_records(rows) if names else ():
            for name in names:
                if len(values[name]) < _ROWS_GLANCED_AT and not is_empty(_source_of(record.get(name))):
                    values[name].append(record[name])
        return values

    def cell(self, record: Record) -> Any:
        """Returns the row's value in the column of images, from the disk if it was left there."""
        return self.read(record.get(self.column or ""))

    def read(self, value: Any) -> Any:
        return self._cells.read(value) if isinstance(value, StoredCell) else value

    def place(self, content: str | Chat, cell: Any, row: int) -> str | Chat:
        """Returns the prompt with an `ImageRef` for each image: at an empty image part or `<image>`, or else first."""
        given = self._listed(cell)
        if not given and not images_in(content):
            if self.column and IMAGE_PLACE in str(content):
                raise BadRow(f"has {IMAGE_PLACE} in its prompt, but nothing in `{self.column}`. Fill it in")
            return content
        chat: Chat = [{"role": "user", "content": content}] if isinstance(content, str) else list(content)
        if given and None not in images_in(chat):
            chat = list(map(_with_marks, chat))
        places = images_in(chat).count(None)
        if not places and not images_in(chat):
            first = next((index for index, message in enumerate(chat) if message["role"] == "user"), -1)
            chat[first] = chat[first] | {"content": MARK * len(given) + chat[first]["content"], "images": given}
        elif places and places != len(given):
            has = f"`{self.column}` has {len(given)}" if self.column else "no column has any (data.images)"
            noun = "images" if places > 1 else "image"
            raise BadRow(f"its prompt has places for {places} {noun}, but {has}. Make them agree")
        elif given and not places:
            self._report_unplaced(given, chat, row)
        left = iter(given)
        folder = self._table.path_of(row).parent
        return _mapped(chat, lambda value: self._checked(next(left) if value is None else value, folder))

    def _report_unplaced(self, given: list[Any], chat: Chat, row: int) -> None:
        own = list(map(_source_of, images_in(chat)))
        if not self._has_doubted and any(_source_of(image) not in own for image in given):
            self._has_doubted = True
            self._on_doubt(
                f"{self._table.location(row)}: its messages have images of their own, and no place for those of "
                f"`{self.column}`. Give those an empty image part, or set data.ignore_columns=[{self.column}]."
            )

    def load(self, content: str | Chat) -> str | Chat:
        """Returns the prompt with its images in place of the references to them."""
        return content if isinstance(content, str) else _mapped(content, _load)

    def _some_records(self, count: int) -> Iterator[Record]:
        records = self._table.records
        stride = len(records) // count + 1
        return (records[row] for row in range(0, len(records), stride))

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
            if isinstance(source, str):
                if source.lower().startswith(("http://", "https://")):
                    if not self._may_fetch:
                        raise BadImage("is a URL. Download it and give its path, or set data.fetch_images=true")
                    return ImageRef(source)
                source = _bytes_or_path(source, folder)
            with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file:
                width, height = size_of(file)
                ref = ImageRef(source, (width, height), _signature(file), _written(source))
            if self._pixels_left > 0:
                self._pixels_left -= max(width * height, _DECODED_PIXELS // _MOST_DECODED_IMAGES)
                decoded_size(_load(ref))
            return ref
        except (BadImage, OSError, ValueError) as error:
            raise _bad_row(source, error) from None


def _holds_images(name: str, records: Iterable[Record]) -> bool:
    """Says whether most of the column's values look like images. Those that are empty or NaN don't count."""
    values = (record.get(name) for record in records)
    filled = (value for value in values if value == value and _source_of(value) not in (None, "", [], "[]"))
    return _mostly(_looks_like_an_image, filled)


def _mostly(test: Callable[[Any], bool], values: Iterable[Any]) -> bool:
    verdicts = list(map(test, values))
    return 2 * sum(verdicts) > len(verdicts)


def _written(source: bytes | str) -> int:
    return Path(source).stat().st_mtime_ns if isinstance(source, str) else 0


def _signature(file: BinaryIO) -> int:
    length = file.seek(0, os.SEEK_END)
    file.seek(max(length - _SIGNED_BYTES, 0))
    end = file.read()
    file.seek(0)
    return zlib.crc32(b"%d" % length + file.read(_SIGNED_BYTES) + end)


def _source_of(value: Any) -> Any:
    """Looks inside the Hub's image struct, and the objects of verl and of OpenAI's API."""
    while isinstance(value, dict) and value.keys() & IMAGE_KEYS:
        value = next(filter(None, map(value.get, IMAGE_KEYS)), None)
    return value.strip() if isinstance(value, str) else value


def _looks_like_an_image(value: Any) -> bool:
    source = _source_of(value)
    if isinstance(source, list):
        return any(map(_looks_like_an_image, source))
    if isinstance(source, str):
        if source.startswith(_IN_BASE64):
            return True
        return bool(_LOOKS_LIKE_ONE.search(source[:20]) or _LOOKS_LIKE_ONE.search(source[-500:]))
    return isinstance(source, bytes | StoredCell)


def _may_be_an_image(value: Any) -> bool:
    """Also takes the name of a file whose type can't be read, but no bytes that are something else."""
    source = _source_of(value)
    if isinstance(source, list):
        return any(map(_may_be_an_image, source))
    if isinstance(source, bytes):
        return source.startswith(FILE_STARTS)
    return _looks_like_an_image(source) or (isinstance(source, str) and bool(_OF_ANOTHER_TYPE.search(source[-500:])))


def _with_marks(message: dict[str, Any]) -> dict[str, Any]:
    """Turns each `<image>` in the message's text into an empty place for an image."""
    text = message["content"]
    if "images" in message or message["role"] == "system" or IMAGE_PLACE not in text:
        return message
    return message | {
        "content": text.replace(MARK, "").replace(IMAGE_PLACE, MARK),
        "images": [None] * text.count(IMAGE_PLACE),
    }


def _mapped(chat: Chat, change: Callable[[Any], Any]) -> Chat:
    """Returns the chat with `change` applied to each of its images."""
    return [
        message | {"images": list(map(change, message["images"]))} if images_in([message]) else message
        for message in chat
    ]


def _bytes_or_path(text: str, folder: Path) -> bytes | str:
    """Returns the bytes of a data URL or of base64. Any other text names a file, whose absolute path is returned."""
    if text.startswith("data:"):
        return from_data_url(text).data
    if text.startswith(_IN_BASE64):
        return from_data_url(f",{text}").data
    return _found(text, folder)


def _found(name: str, folder: Path) -> str:
    """Returns the absolute path. A relative one counts from the data file's folder, or else from the working one."""
    path = Path(name.removeprefix("file://")).expanduser()
    for candidate in (folder / path, path, folder / name.replace("\\", "/")):
        if candidate.is_file():
            return str(candidate.absolute())
    where = "" if path.is_absolute() else f" from {folder}"
    raise BadImage(f"is missing{where}. Correct its path, or remove the row")


def _load(ref: ImageRef) -> Image:
    source = ref.source
    if isinstance(source, bytes):
        return Image(source)
    try:
        if ref.size:
            with Path(source).open("rb") as file:
                image = Image(file.read(MAX_BYTES + 1))
                has_changed = (_signature(file), _written(source)) != (ref.signature, ref.written)
            if has_changed:
                raise RunError(f"{source} has changed since the run checked it. {AFTER_A_CHANGE}")
            return image
        return Image(run_to_completion(_download(source)))
    except (OSError, ValueError, HttpError) as error:
        raise _bad_row(source, error) from None


async def _download(url: str) -> bytes:
    async with HttpClient(most_bytes=MAX_BYTES) as http:
        return await http.download(url, name="its server", seconds=_DOWNLOAD_SECONDS)


def _bad_row(source: bytes | str, error: Exception) -> BadRow:
    name = f"the image {shorten(source, 120)}" if isinstance(source, str) else "an image"
    return BadRow(error.about(name) if isinstance(error, BadImage) else f"{name} can't be read ({error}). Check it")
