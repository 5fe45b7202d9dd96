"""Turn a prompt and a response into the ids that a reward model or a classifier reads."""

import logging
from collections.abc import Sequence

from rlhf.batch import Messages, Prompt
from rlhf.chat.encoder import Chat
from rlhf.chat.history import ids_with_history, transcript
from rlhf.chat.messages import as_messages, well_formed
from rlhf.chat.templates import choose_template
from rlhf.errors import RLHFError
from rlhf.models.loading.source import Source

log = logging.getLogger(__name__)

# sentence-transformers writes one of these into the config of a cross-encoder that it trains.
_CROSS_ENCODER_KEYS = ("sbert_ce_default_activation_function", "sentence_transformers")


class RewardTokenizer:
    """The model's own tokenizer, in one of three forms: a chat, a text pair, or one joined text.

    In all of them, a special token's name in the response or the history stays ordinary text.
    """

    def __init__(self, source: Source, pair: bool | None) -> None:
        """`pair` is the setting of that name. With None, cross-encoders get a pair."""
        self._source, self._chat = source, Chat(source.tokenizer())
        tokenizer, config = self._chat.tokenizer, source.config
        if source.is_safe_rlhf and not tokenizer.chat_template:
            tokenizer.chat_template = choose_template(tokenizer, "safe_rlhf")
        self._limit = min(source.context or 2**31, tokenizer.model_max_length)
        self._has_warned = False

        # Our exports and safe-rlhf's were trained on a single text, and on its very last token.
        is_stock = not (source.is_safe_rlhf or hasattr(config, "score_type"))
        self._pad_id = None
        if is_stock and source.is_causal:
            self._pad_id = getattr(config.get_text_config(), "pad_token_id", None)
        if pair and source.is_causal:
            raise RLHFError(f"{source} is a causal model. Only an encoder reads a text pair.")
        may_take_pairs = is_stock and not source.is_causal and not tokenizer.chat_template
        is_cross_encoder = any(hasattr(config, key) for key in _CROSS_ENCODER_KEYS)
        self._is_pair = may_take_pairs and is_cross_encoder if pair is None else pair
        if self._is_pair:
            log.info("%s reads the prompt and the response as a text pair.", source)
        elif may_take_pairs:
            log.info(
                "%s reads the prompt and the response joined into one text. If it was trained on "
                "text pairs, set %s.pair=true.",
                *(source, "cost" if source.setting.startswith("cost") else "reward"),
            )

    def encode(
        self, prompts: Sequence[Prompt], responses: Sequence[str], histories: Sequence[Messages]
    ) -> list[tuple[list[int], list[bool]]]:
        """Each row's ids, and for each id whether its token type is 1, as in a pair's second text.

        A history is the messages between the prompt and the response, in an episode of several
        turns. In a pair, it joins the prompt.
        """
        chat, rows = self._chat, list(zip(prompts, responses, histories, strict=True))
        if self._is_pair:
            return [
                self._encode_pair(_as_text(prompt) + _as_lines(history), response)
                for prompt, response, history in rows
            ]
        has_template = bool(chat.tokenizer.chat_template)
        if has_template and any(histories):
            all_ids = [
                ids_with_history(chat, prompt, history, response)
                if history
                else chat.literal.ids(self._text(prompt, response, history))
                for prompt, response, history in rows
            ]
        else:
            texts = [self._text(*row) for row in rows]
            all_ids = chat.literal.ids_of_all(texts, add_special_tokens=not has_template)
        return [(ids, [False] * len(ids)) for ids in map(self._trimmed, all_ids)]

    def _text(self, prompt: Prompt, response: str, history: Messages) -> str:
        """The whole text, with the response disguised. With a template, there is no history."""
        chat = self._chat
        if chat.tokenizer.chat_template:
            return chat.scored_text(prompt, chat.literal.disguise(response))
        if history or not isinstance(prompt, str):
            response = f"{_as_lines(history)}\n{response}"
        return _as_text(prompt) + chat.literal.disguise(response)

    def _trimmed(self, ids: list[int]) -> list[int]:
        # A stock classifier reads the last token that is not padding. Where its padding is EOS,
        # that is the token before the template's closing EOS, and it was trained on that one.
        while len(ids) > 1 and ids[-1] == self._pad_id:
            ids = ids[:-1]
        if len(ids) > self._limit:
            self._warn_once("reads only the last %d tokens of a text.")
            first = ids[:1] if ids[0] in self._chat.tokenizer.all_special_ids else []  # BOS or CLS
            ids = first + ids[len(first) - self._limit :]
        return ids

    def _encode_pair(self, prompt: str, response: str) -> tuple[list[int], list[bool]]:
        encoded = self._chat.tokenizer(
            [prompt], [response], truncation=True, max_length=self._limit, split_special_tokens=True
        )
        ids = encoded["input_ids"][0]
        if len(ids) == self._limit:
            self._warn_once("reads only %d tokens of a pair. The longer text loses its end.")
        types = encoded["token_type_ids"][0] if "token_type_ids" in encoded else [0] * len(ids)
        if max(types, default=0) > 1:
            raise RLHFError(
                f"{self._source} has more than two token types, so it can't get a pair."
            )
        return ids, [kind == 1 for kind in types]

    def _warn_once(self, about_limit: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning("%s %s", self._source, about_limit % self._limit)


def _as_text(prompt: Prompt) -> str:
    return "\n".join(message["content"] for message in as_messages(prompt))


def _as_lines(history: Messages) -> str:
    return f"\n{well_formed(transcript(history))}" if history else ""
