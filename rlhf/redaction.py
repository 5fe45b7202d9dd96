"""Keep secrets out of messages. Error messages and log messages all pass through `redact`."""

import json
import os
import re
from functools import cache
from urllib.parse import quote

_SHORTEST = 6  # hiding a shorter value would mangle ordinary words and numbers
_SECRET_WORD = re.compile(r"secret|passw(or)?d|credential|apikey")
_SECRET_LAST_WORDS = ("authorization", "auth", "bearer", "cookie")
# The words that make "token" mean one of a tokenizer's, and those that make "key" mean a password.
_OF_TOKENIZER = r"stop|eos|eot|bos|pad|sep|unk|cls|mask|start|end|special|think|answer|max|min|per"
_OF_ACCESS = r"api|access|private|account|client|app|service|license|subscription|openai|anthropic"

_known: set[str] = set()


@cache  # `redact` asks about every environment variable
def names_a_secret(name: str) -> bool:
    """Whether an argument or a variable of this name, such as `openai_token`, holds a secret."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    *before, last = ["", "", *words]
    if last in _SECRET_LAST_WORDS or any(map(_SECRET_WORD.search, words)):
        return True
    if last == "token":
        return not re.fullmatch(_OF_TOKENIZER, before[-1])
    return last == "key" and (name == "KEY" or bool(re.fullmatch(_OF_ACCESS, before[-1])))


def remember_secret(value: str) -> None:
    """Hide `value` in all messages from now on, also where it is escaped."""
    _known.update(
        {value, value.strip(), repr(value)[1:-1], json.dumps(value)[1:-1], quote(value, "")}
    )


def redact(text: str) -> str:
    """`text` with *** for each remembered secret, and for each secret in the environment."""
    secrets = _known | {value for name, value in os.environ.items() if names_a_secret(name)}
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) < _SHORTEST:
            continue
        text = text.replace(secret, "***")
        # A message may quote only the start of a long value. Twelve characters are more than the
        # prefix that a vendor's keys have in common.
        if len(secret) > 12 and not secret.startswith(("/", "http")):
            while (start := text.find(secret[:12])) >= 0:
                quoted = os.path.commonprefix([text[start:], secret])
                text = text.replace(quoted, "***")
    return text
