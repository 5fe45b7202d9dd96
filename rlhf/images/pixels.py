"""Open an image as a person sees it, and check one with as little decoding as possible."""

import base64
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps

from rlhf.errors import BadRow, first_line

MAX_PIXELS = 2**26  # 8,192 by 8,192
# Pillow has more, of which some start other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
_QUARTER_TURNS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height
_JPEG_SCAN, _JPEG_END = b"\xff\xda", b"\xff\xd9"


def inspect(content: bytes) -> tuple[int, int, str]:
    """An image file's upright width and height, and its format. Raises BadRow if it is damaged.

    A PNG is checked by its checksums, and a JPEG by its end marker. Other files are decoded.
    """
    with _opened(content) as image:
        kind = image.format or ""
        is_whole_jpeg = kind == "JPEG" and content.rfind(_JPEG_END) > content.rfind(_JPEG_SCAN)
        if kind == "PNG" and b"eXIf" not in content and b"orientation" not in content.lower():
            image.verify()
            return *image.size, kind
        if not is_whole_jpeg:
            return *ImageOps.exif_transpose(image).size, kind
        width, height = image.size
        if image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS:
            return height, width, kind
        return width, height, kind


def decode(content: bytes) -> Image.Image:
    """An image file's first frame, by `as_seen`. Raises BadRow if it is damaged."""
    with _opened(content) as image:
        return as_seen(image)


def as_seen(image: Image.Image) -> Image.Image:
    """A copy in 8-bit RGB: upright, in sRGB if it has a profile, and on white where transparent."""
    require_size(image)
    image = ImageOps.exif_transpose(image)
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = _in_8_bits(image)
    if image.has_transparency_data:
        image = image.convert("LA" if image.mode == "La" else image.mode).convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    if profile:
        with suppress(ImageCms.PyCMSError):  # a viewer ignores a profile that doesn't fit, too
            profiles = io.BytesIO(profile), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, *profiles, outputMode="RGB") or image
    image = image.convert("RGB")
    image.info.clear()
    return image


def as_png(image: Image.Image) -> bytes:
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def data_uri(image: Image.Image) -> str:
    return f"data:image/png;base64,{base64.b64encode(as_png(image)).decode()}"


def require_size(image: Image.Image) -> None:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        size = f"{image.width:,} by {image.height:,} pixels"
        raise BadRow(f"has {size}, and the limit is {MAX_PIXELS:,} in all")


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip at 255. Only 16-bit modes have a known white, so others go by their top."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    top = 65535 if image.mode.startswith("I;16") else float(values.max())
    whites = (1, 255, 65535) if image.mode == "F" else (255, 65535)
    white = next((x for x in whites if top <= x), top)
    return Image.fromarray((values.clip(0) * (255 / white)).round().astype(np.uint8))


@contextmanager
def _opened(content: bytes) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(content), formats=_FORMATS)
        require_size(image)
        yield image
    except Image.UnidentifiedImageError:
        raise BadRow(f"is damaged, or in none of the formats {', '.join(_FORMATS)}") from None
    except Image.DecompressionBombError:
        raise BadRow(f"has more than {MAX_PIXELS:,} pixels, which is the limit") from None
    except (BadRow, MemoryError):
        raise
    except Exception as error:  # each of Pillow's decoders has its own
        raise BadRow(f"is damaged ({first_line(error)})") from None
