"""The API key of an episode."""

import re
import secrets

from rlhf.agents.request import Refusal

_PREFIX = "sk-rlhf-"


def new_key() -> str:
    return _PREFIX + secrets.token_hex(24)


def without_keys(text: str) -> str:
    """Also without the start of one, as a shortened message quotes it."""
    return re.sub(rf"{_PREFIX}[0-9a-f]{{4,}}", "***", text)


def body_without_keys(body: bytes) -> bytes:
    """An agent may pass its key on, as in a tool's output. It must not reach the model or a log."""
    return re.sub(rf"{_PREFIX}[0-9a-f]{{16,}}".encode(), b"***", body)


def invalid_key() -> Refusal:
    message = "The API key is missing or wrong, or its episode has ended."
    return Refusal(message, 401, "invalid_api_key")
