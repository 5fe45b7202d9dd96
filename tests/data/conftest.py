import copy
import logging.handlers
from functools import cache

import pytest

import rlhf
from rlhf.chat.encoder import Chat
from rlhf.data.encode import DataSpec
from rlhf.data.prepare import prepare
from tests.support import tiny


@cache
def config_without_data(*settings):
    """Composing a config takes longer than most tests here do."""
    return rlhf.load_config("sft", ["data.train=null", *settings])


@pytest.fixture(scope="session")
def load(tmp_path_factory):
    """Prepare a file, or rows, with a tokenizer that decodes to the very text."""
    tokenizer = tiny.byte_tokenizer()

    def load(source, *settings, kind="sft", limit=500, template=None):
        rows = not isinstance(source, str) and not hasattr(source, "exists")
        if isinstance(source, str):  # it may have options, as in {path:...}
            config = rlhf.load_config("sft", [f"data.train={source}", *settings])
        else:
            config = copy.deepcopy(config_without_data(*settings))
            config.data.train = None if rows else source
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
