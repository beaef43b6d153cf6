"""Decodes and encodes images with Pillow, within limits. Every call blocks, and only these import the library."""

import base64
import binascii
import contextlib
import functools
import io
import os
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, BinaryIO

from grpo.errors import InputError, shorten
from grpo.images import Image, content_of, converted
from grpo.media import BadMedia

if TYPE_CHECKING:
    import PIL.Image

MAX_BYTES = 32 << 20
MAX_PIXELS = 50_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # some of Pillow's others run programs
FILE_STARTS = (b"\x89PNG", b"\xff\xd8", b"RIFF", b"GIF8", b"BM", b"II*\0", b"MM\0*")
_ENDINGS = {"PNG": b"IEND\xaeB`\x82", "JPEG": b"\xff\xd9", "GIF": b"\x00;"}
_ORIENTATION = 0x0112  # a tag of EXIF
_SIDEWAYS = (5, 6, 7, 8)  # the orientations that swap width and height
_PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")
_THUMBNAIL = (256, 256)
_MOST_SIZES = 1 << 16

_sizes: dict[str, tuple[int, int]] = {}  # by the image's key, so that its bytes are not kept


class BadImage(BadMedia):
    """Says what is wrong with an image, and the cure. It is given the words that follow the image's name."""

    def about(self, name: str) -> str:
        return f"{name} {self.args[0]}"

    def __str__(self) -> str:
        return self.about("an image")


def size_of(file: BinaryIO) -> tuple[int, int]:
    """Returns the upright width and height. It reads the header and the last bytes, unless those look cut off."""
    with _opened(file) as picture:
        # For a PNG, `getexif` would decode it all, in search of EXIF data that may follow the pixels.
        has_exif = picture.format != "PNG" or "exif" in picture.info
        is_sideways = has_exif and picture.getexif().get(_ORIENTATION) in _SIDEWAYS
        width, height = picture.size
        if ending := _ENDINGS.get(picture.format or ""):
            file.seek(-len(ending), os.SEEK_END)
            if file.read() != ending:
                picture.load()
        return (height, width) if is_sideways else (width, height)


def decode(image: Image) -> "PIL.Image.Image":
    """Returns the image upright and in RGB, with white where it was transparent. Of an animation, the first frame."""
    with _opened(io.BytesIO(image.data)) as opened:
        import PIL.Image
        import PIL.ImageOps

        picture = PIL.ImageOps.exif_transpose(opened)
        if picture.mode.startswith("I;16"):  # converting would clip it to white
            picture = picture.convert("I").point(lambda value: value / 256)
        if picture.has_transparency_data:
            picture = PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        picture = picture.convert("RGB")
        picture.info = {}
        return picture


def decoded_size(image: Image) -> tuple[int, int]:
    """Returns the size that `decode` gives, and so raises for a damaged image. One that comes again is not decoded."""
    size = _sizes.get(image.key)
    if not size:
        if len(_sizes) >= _MOST_SIZES:
            _sizes.clear()
        size = decode(image).size
        _sizes[image.key] = size
    return size


def encode(picture: "PIL.Image.Image") -> Image:
    """Stores a Pillow image without loss."""
    storable = picture if picture.mode in _PNG_MODES else picture.convert("RGB")
    file = io.BytesIO()
    storable.save(file, "PNG", compress_level=1, exif=picture.getexif())
    return Image(file.getvalue())


def for_users(inputs: dict[str, Any], as_urls: bool = False) -> dict[str, Any]:
    """Converts the images in chats and columns to Pillow's, in parts as TRL has them, or to OpenAI's data URLs."""
    convert = functools.cache(as_data_url if as_urls else decode)

    def part(image: Image) -> dict[str, Any]:
        if as_urls:
            return {"type": "image_url", "image_url": {"url": convert(image)}}
        return {"type": "image", "image": convert(image)}

    return {name: converted(value, convert, part) for name, value in inputs.items()}


def is_picture(value: Any) -> bool:
    """Says whether the value is a Pillow image, without importing Pillow."""
    return hasattr(type(value), "getbands")


def as_data_url(image: Image) -> str:
    """Returns a URL from which any reader gets the pixels that `decode` gives."""
    with _opened(io.BytesIO(image.data)) as picture:
        is_plain = picture.mode == "RGB" and not picture.has_transparency_data and _ORIENTATION not in picture.getexif()
        kind = picture.format if is_plain and picture.format in ("PNG", "JPEG") else None
    data = image.data if kind else encode(decode(image)).data
    return f"data:image/{(kind or 'png').lower()};base64,{base64.b64encode(data).decode()}"


def from_data_url(url: str) -> Image:
    try:
        return Image(base64.b64decode(url.partition(",")[2]))
    except (binascii.Error, ValueError) as error:
        raise BadImage(f"is a data URL whose base64 can't be read ({error}). Encode it again") from None


def thumbnail(image: Image) -> bytes:
    picture = decode(image)
    picture.thumbnail(_THUMBNAIL)
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=80)
    return file.getvalue()


def observed(result: Any) -> dict[str, Any] | None:
    """Returns the content of what users' code has returned, if that is an image, or a list of images and texts.

    A path or a URL is no image here, since the model may have chosen it.
    """
    pieces = []
    for piece in result if isinstance(result, list | tuple) else [result]:
        match piece:
            case {"type": "text", "text": str(text)}:
                piece = text
            case {"type": "image", "image": picture} if is_picture(picture):
                piece = picture
            case {"type": "image_url", "image_url": {"url": str(url)}} if url.startswith("data:image/"):
                piece = from_data_url(url)
        if not (isinstance(piece, str | Image) or is_picture(piece)):
            return None
        pieces.append(encode(piece) if is_picture(piece) else piece)
    content = content_of(pieces)
    return content if "images" in content else None


@contextlib.contextmanager
def _opened(file: BinaryIO) -> Iterator["PIL.Image.Image"]:
    try:
        import PIL.Image
    except ImportError:
        raise InputError("Images need a library. Install it: pip install pillow") from None
    count = file.seek(0, os.SEEK_END)
    if count > MAX_BYTES:
        raise BadImage(f"has {count / 2**20:,.0f} MiB, over the limit of {MAX_BYTES >> 20}. Save it smaller")
    too_large = BadImage(f"is over the limit of {MAX_PIXELS // 10**6} million pixels. Scale it down")
    warnings.filterwarnings("ignore", category=PIL.Image.DecompressionBombWarning)  # our limit is lower
    try:
        with PIL.Image.open(file, formats=_FORMATS) as picture:
            if picture.width * picture.height > MAX_PIXELS:
                raise too_large
            yield picture
    except PIL.Image.DecompressionBombError:
        raise too_large from None
    except PIL.UnidentifiedImageError:
        raise BadImage(f"is damaged, or of none of the types {', '.join(_FORMATS)}. Save it as one") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise BadImage(f"is damaged ({shorten(str(error), 80)}). Replace it") from None
