"""A run's data as its model will see it. Nothing here loads weights or starts DeepSpeed."""

from typing import Any

from rlhf.config.schema import Config, PPOConfig
from rlhf.data.chat import Chat
from rlhf.data.prepare import Data, Needs, prepare
from rlhf.errors import RLHFError
from rlhf.models.source import Source

DEFAULT_MAX_LENGTH = 2048
KINDS = {"sft": "sft", "reward": "pairs", "ppo": "prompts"}


def load_data(config: Config, source: Source, given: dict[str, Any]) -> Data:
    """`given` holds the rows that a program passed as "train" or "eval", if it did."""
    chat = Chat(source.tokenizer(config.model.tokenizer), source.generation_config().eos_token_id)
    needs = Needs(KINDS[config.trainer], _limit(config, source), source.vocab_size, config.seed)
    return prepare(config.data, chat, needs, given)


def _limit(config: Config, source: Source) -> int:
    asked = config.data.max_length
    if source.context is None:
        return asked or DEFAULT_MAX_LENGTH
    new_tokens = config.rollout.max_new_tokens if isinstance(config, PPOConfig) else 0
    room = source.context - new_tokens
    if (asked or 1) > room:
        wanted = [f"data.max_length={asked}"] * bool(asked)
        wanted += [f"rollout.max_new_tokens={new_tokens}"] * bool(new_tokens)
        raise RLHFError(
            f"{source} holds {source.context} tokens: too few for {' plus '.join(wanted)}."
        )
    return asked or min(room, DEFAULT_MAX_LENGTH)
