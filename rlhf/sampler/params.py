"""How tokens are drawn, and what ends a response."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from rlhf.chat.encoder import Chat
from rlhf.config.rl import RolloutConfig
from rlhf.errors import RLHFError


@dataclass(frozen=True)
class SamplingParams:
    """The settings for drawing tokens and for stopping.

    The temperature is not here: it is part of the policy, whose log-probs use it too. A model's
    own generation config has no say, apart from its stop tokens.
    """

    stop_ids: Sequence[int]
    decode: Callable[[Sequence[int]], str]  # for finding stop strings
    stop_strings: Sequence[str] = ()
    top_k: int | None = None
    top_p: float | None = None

    @classmethod
    def from_config(cls, config: RolloutConfig, chat: Chat) -> "SamplingParams":
        stop_ids = [*chat.stop_ids, *(_id_of(token, chat) for token in config.stop_tokens)]
        decode = partial(chat.tokenizer.decode, clean_up_tokenization_spaces=False)
        return cls(stop_ids, decode, config.stop_strings, config.top_k, config.top_p)


def _id_of(token: str, chat: Chat) -> int:
    vocabulary = chat.tokenizer.get_vocab()
    if token in vocabulary:
        return vocabulary[token]
    ids = chat.tokenizer(token, add_special_tokens=False)["input_ids"]
    if len(ids) != 1 or ids[0] == chat.tokenizer.unk_token_id:
        raise RLHFError(
            f"rollout.stop_tokens: {token!r} is not one token. Use rollout.stop_strings."
        )
    return ids[0]
