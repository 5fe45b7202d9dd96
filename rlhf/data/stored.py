"""Keep a row's fields as JSON text, and get back the tuples, bytes, dates and such that JSON lacks.

Parquet files and a program's rows may have them, and a reward function expects them as they were:
a table from a number to a colour is of no use once its keys are text.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from PIL import Image

from rlhf.errors import BadRow
from rlhf.images.files import ImageFile, cached_images, read_image

_KIND = "\0kind"  # the key of an object that stands for another value
_LONGEST_INT = 10_000  # bits. Python refuses to print a much longer number in decimal.
_BUILD: dict[str, Callable[[Any], Any]] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "dict": dict,
    "int": lambda digits: int(digits, 16),
    "bytes": bytes.fromhex,
    "timedelta": lambda microseconds: timedelta(microseconds=microseconds),
    "datetime": datetime.fromisoformat,
    "date": date.fromisoformat,
    "time": time.fromisoformat,
    "Decimal": Decimal,
    "UUID": UUID,
    "image": lambda fields: ImageFile(*fields),
}


def store(value: Any) -> str:
    """`value` as text for `restore`. Arrays become lists, and other objects their text."""
    return json.dumps(_encoded(value))


def restore(text: str) -> Any:
    return json.loads(text, object_hook=lambda x: _BUILD[x[_KIND]](x["value"]) if _KIND in x else x)


def _encoded(value: Any) -> Any:
    if isinstance(value, int) and value.bit_length() > _LONGEST_INT:
        return {_KIND: "int", "value": hex(value)}
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, list):
        return list(map(_encoded, value))
    if isinstance(value, dict):
        if all(isinstance(key, str) and key != _KIND for key in value):
            return {key: _encoded(item) for key, item in value.items()}
        return {_KIND: "dict", "value": [[_encoded(k), _encoded(x)] for k, x in value.items()]}
    if isinstance(value, tuple):
        return {_KIND: "tuple", "value": list(map(_encoded, value))}
    if isinstance(value, set | frozenset):  # sorted, since their order differs between processes
        kind = "set" if isinstance(value, set) else "frozenset"
        return {_KIND: kind, "value": sorted(map(_encoded, value), key=json.dumps)}
    if isinstance(value, bytes):
        return {_KIND: "bytes", "value": value.hex()}
    if isinstance(value, Image.Image):
        with suppress(BadRow):  # which is reported with its row, if the image is used
            value = read_image(value, store=cached_images())
    if isinstance(value, ImageFile):
        return {_KIND: "image", "value": list(astuple(value))}
    if isinstance(value, timedelta):
        return {_KIND: "timedelta", "value": value // timedelta(microseconds=1)}
    for of_text in (datetime, date, time, Decimal, UUID):  # a datetime is also a date
        if isinstance(value, of_text) and str(value) != "NaT":  # pandas' missing time
            return {_KIND: of_text.__name__, "value": str(value)}
    return _encoded(value.tolist()) if hasattr(value, "tolist") else str(value)
