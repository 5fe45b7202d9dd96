"""Every image is a file. One that came as bytes or pixels is stored under its content's hash."""

import base64
import binascii
import hashlib
import os
import re
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse

from PIL import Image

from rlhf.errors import BadRow, RLHFError, first_line
from rlhf.images import pixels
from rlhf.values import describe_value

MAX_BYTES = 2**28
_URL = re.compile(r"(?i)[a-z][a-z0-9+.-]+://")
# The keys under which data sets and chat APIs keep an image's source, in order of precedence.
_SOURCE_KEYS = (
    "bytes",
    "image",
    "image_url",
    "image_pil",
    "url",
    "path",
    "base64",
    "data",
    "source",
    "value",
)
_ENDING = re.compile(r"(?i)\.(a?png|jpe?g|jfif|webp|gif|bmp|tiff?|p[pgb]m|avif|hei[cf]|svg|jxl)$")
_SIGNATURE = re.compile(
    rb"(?s)\x89PNG|\xff\xd8|RIFF....WEBP|GIF8|BM|II\*\0|MM\0\*|P[1-6]\s|....ftyp"
)

KEY_BITS = 46  # of a digest, in a token's id

_stores: list[Path] = []  # see `storing_in`
known_files: dict[int, "ImageFile"] = {}  # by `short`. All the runs of a process can share it


@dataclass(frozen=True, slots=True)
class ImageFile:
    """A reference to an image. It is all that ranks, workers and checkpoints pass on.

    Wherever one is made or unpickled, it enters `known_files`, which gives marks and ids a meaning.

    Attributes:
        digest: The start of the SHA-256 of the file's content, in hex.
        path: An absolute one.
        width: As a person sees it, so after any EXIF rotation. So is `height`.
    """

    digest: str
    path: str
    width: int
    height: int

    def __post_init__(self) -> None:
        known_files[short(self.digest)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageFile, (self.digest, self.path, self.width, self.height)

    def __fspath__(self) -> str:
        return self.path

    __str__ = __fspath__

    def content(self) -> bytes:
        """The file's bytes. Raises RLHFError if they are no longer those of `digest`."""
        try:
            content = _read(Path(self.path))
        except BadRow as fault:
            raise RLHFError(f"The image {self.path} {fault}.") from None
        if _digest(content) != self.digest:
            raise RLHFError(f"The image {self.path} has changed since it was first read.")
        return content

    def open(self) -> Image.Image:
        """In RGB, as a person sees it."""
        content = self.content()
        try:
            return pixels.decode(content)
        except BadRow as fault:
            raise RLHFError(f"The image {self.path} {fault}.") from None


def short(digest: str) -> int:
    return int(digest[:12], 16) % 2**KEY_BITS


def cache_folder() -> Path:
    """Where tokenized rows are kept, and images that have no file of their own."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rlhf"
    return Path(os.environ.get("RLHF_CACHE") or default)


def cached_images() -> Path:
    return cache_folder() / "images"


@contextmanager
def storing_in(folder: Path) -> Iterator[None]:
    """Keep new images here. A run's tools make images that its checkpoints and logs refer to."""
    _stores.append(folder)
    try:
        yield
    finally:
        _stores.remove(folder)


def stamp_of(path: Path) -> list[int]:
    """Numbers that change when the file does. A missing file has none."""
    with suppress(OSError, ValueError):
        status = path.stat()
        return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return []


def looks_like_image(source: Any, folder: Path | None = None) -> bool:
    """Whether a value is meant as an image, be it usable or not. `folder` is for a bare name."""
    if isinstance(source, Image.Image | ImageFile | Path) or is_url(source):
        return True
    if isinstance(source, str):
        if source[:11].lower() == "data:image/" or _ENDING.search(source[-9:].rstrip()):
            return True
        with suppress(OSError, ValueError):
            if folder and (path := path_of(source, folder)) and path.is_file():
                with path.open("rb") as file:
                    source = file.read(16)
    return isinstance(source, bytes) and bool(_SIGNATURE.match(source))


def source_in(value: Any) -> Any:
    """The path, bytes, data: URI or PIL image in a cell or in a message's part. None if empty."""
    while isinstance(value, dict):
        key = next((key for key in _SOURCE_KEYS if value.get(key) is not None), None)
        value = value.get(key)
        if key in ("base64", "data") and isinstance(value, str) and not is_data_uri(value):
            value = f"data:;base64,{value}"
    return None if isinstance(value, str | bytes) and not value else value


def is_data_uri(value: Any) -> bool:
    return isinstance(value, str) and value[:5].lower() == "data:"


def is_url(value: Any) -> bool:
    return isinstance(value, str) and bool(_URL.match(value)) and not value.startswith("file://")


def path_of(source: Any, folder: Path) -> Path | None:
    """Where the file is, if `source` names one. A relative path starts at `folder`."""
    if not isinstance(source, str | Path) or is_data_uri(source) or is_url(source):
        return None
    name = str(source)
    name = unquote(urlparse(name).path) if name.startswith("file://") else name
    return (folder / os.path.expanduser(name)).absolute()  # noqa: PTH111


def read_image(source: Any, folder: Path = Path(), store: Path | None = None) -> ImageFile:
    """Check an image. Raises BadRow, with a message that names it.

    Args:
        source: As `source_in` gives it.
        folder: Where a relative path starts.
        store: The folder for an image without a file. By default a run's, or else the cache.
    """
    if isinstance(source, ImageFile):
        return source
    path = path_of(source, folder)
    try:
        content = _read(path) if path else _content_of(source)
        width, height, kind = pixels.inspect(content)
    except BadRow as fault:
        name = f" {str(path or source)[:300]}" if path or is_url(source) else ""
        raise BadRow(f"the image{name} {fault}") from None
    digest = _digest(content)
    if path is None:
        store = store or (_stores[-1] if _stores else cached_images())
        path = (store / f"{digest}.{kind.lower()}").absolute()
        _write_once(path, content)
    return ImageFile(digest, str(path), width, height)


def copy_image(source: Any) -> ImageFile:
    """`read_image` for one that a program gives, which may overwrite its file with the next."""
    file = read_image(source)
    return read_image(file.content()) if path_of(source, Path()) else file


def _content_of(source: Any) -> bytes:
    """The bytes of a file with this image, which is no path."""
    if isinstance(source, bytes | bytearray):
        return bytes(source)
    if isinstance(source, Image.Image):
        try:
            return pixels.as_png(pixels.as_seen(source))
        except (OSError, ValueError) as error:  # it reads its file only now
            raise BadRow(f"is damaged ({first_line(error)})") from None
    if is_url(source):
        raise BadRow("is a URL, and none is fetched. Download it, and give its path")
    if not is_data_uri(source):
        kinds = "a path, bytes, a data: URI or a PIL image"
        raise BadRow(f"must be {kinds}, not {describe_value(source)}")
    try:
        return base64.b64decode(source.partition(";base64,")[2])
    except (binascii.Error, ValueError):
        raise BadRow("is a data: URI that is not valid base64") from None


def _write_once(path: Path, content: bytes) -> None:
    """Write a file that is named by its content. Other processes may do so at the same time."""
    try:
        if not path.exists() or path.stat().st_size != len(content):
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".", delete=False) as draft:
                draft.write(content)
            Path(draft.name).chmod(0o644)
            Path(draft.name).replace(path)
    except OSError as error:
        raise RLHFError(f"Cannot write an image to {path.parent} ({error.strerror}).") from None


def _read(path: Path) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # a pipe or a device might never end
            raise BadRow("is not a file")
        if status.st_size > MAX_BYTES:
            raise BadRow(f"has {status.st_size:,} bytes, and the limit is {MAX_BYTES:,}")
        return path.read_bytes()
    except FileNotFoundError:
        raise BadRow("is missing") from None
    except (OSError, ValueError) as error:
        raise BadRow(f"cannot be read ({getattr(error, 'strerror', error)})") from None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
