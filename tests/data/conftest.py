import logging.handlers

import pytest

import rlhf
from rlhf.chat.encoder import Chat
from rlhf.data.prepare import DataSpec, prepare
from tests.support import tiny


@pytest.fixture(scope="session")
def load(tmp_path_factory):
    """Prepare a file, or rows, with a tokenizer that decodes to the very text."""
    tokenizer = tiny.byte_tokenizer()

    def load(source, *settings, kind="sft", limit=500, template=None):
        rows = not isinstance(source, str) and not hasattr(source, "exists")
        config = rlhf.load_config("sft", [f"data.train={'null' if rows else source}", *settings])
        tokenizer.chat_template = template
        given = {"train": source} if rows else {}
        return prepare(config.data, Chat(tokenizer), DataSpec(kind, limit, 300, 0), given)

    return load


@pytest.fixture
def notes():
    """Call it for the warnings that the package has logged since the last call."""
    handler = logging.handlers.BufferingHandler(1000)
    handler.setLevel(logging.WARNING)
    logger = logging.getLogger("rlhf")
    level = logger.level
    logger.setLevel(logging.WARNING)
    logger.addHandler(handler)

    def notes():
        text = "\n".join(record.getMessage() for record in handler.buffer)
        handler.flush()
        return text

    yield notes
    logger.removeHandler(handler)
    logger.setLevel(level)
