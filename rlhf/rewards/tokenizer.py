"""Turn a prompt and a response into the ids that a reward model or a classifier reads."""

from collections.abc import Sequence

from rlhf.batch import Messages, Prompt
from rlhf.chat.encoder import Chat
from rlhf.chat.history import ids_with_history, transcript
from rlhf.chat.messages import as_messages, well_formed
from rlhf.chat.templates import choose_template
from rlhf.errors import RLHFError
from rlhf.images.marks import files_in
from rlhf.models.loading.image_processor import image_processor, processor_template
from rlhf.models.loading.source import Source

# sentence-transformers writes one of these into the config of a cross-encoder that it trains.
_CROSS_ENCODER_KEYS = ("sbert_ce_default_activation_function", "sentence_transformers")


class RewardTokenizer:
    """The model's own tokenizer, in one of three forms: a chat, a text pair, or one joined text.

    In all of them, a special token's name in the response or the history stays ordinary text.

    Attributes:
        limit: The most tokens that the model can read.
    """

    def __init__(self, source: Source, pair: bool | None) -> None:
        """`pair` is the setting of that name. With None, cross-encoders get a pair."""
        self._source, tokenizer, config = source, source.tokenizer(), source.config
        tokenizer.chat_template = processor_template(source) or tokenizer.chat_template
        self._chat = Chat(tokenizer, processor=image_processor(source))
        if source.is_safe_rlhf and not tokenizer.chat_template:
            tokenizer.chat_template = choose_template(tokenizer, "safe_rlhf")
        self.limit = source.context or tokenizer.model_max_length
        self._cuts = source.reads_as_first_release
        if self._cuts or not source.is_causal:  # some encoders can't use all of their positions
            self.limit = min(self.limit, tokenizer.model_max_length)

        # Our exports and other libraries' were trained on a single text, and on its last token.
        is_stock = not (source.foreign_head or hasattr(config, "score_type"))
        self._pad_id = None
        if is_stock and source.is_causal:
            self._pad_id = getattr(config.get_text_config(), "pad_token_id", None)
        if pair and source.is_causal:
            raise RLHFError(f"{source} is a causal model. Only an encoder reads a text pair.")
        if pair is None and is_stock and not source.is_causal and not tokenizer.chat_template:
            pair = any(hasattr(config, key) for key in _CROSS_ENCODER_KEYS)
            if not pair and config.num_labels == 1 and not source.reads_as_first_release:
                raise RLHFError(
                    f"{source} may have been trained on the prompt and the response as a text "
                    "pair, as most encoders with one output are, or on the two joined into one "
                    f"text. Set {key_for(source, 'pair')} to true or false."
                )
        self._is_pair = pair

    def encode(
        self, prompts: Sequence[Prompt], responses: Sequence[str], histories: Sequence[Messages]
    ) -> list[tuple[list[int], list[bool]]]:
        """Each row's ids, and for each id whether its token type is 1, as in a pair's second text.

        A history is the messages between the prompt and the response, in an episode of several
        turns. In a pair, it joins the prompt.
        """
        chat, rows = self._chat, list(zip(prompts, responses, histories, strict=True))
        if chat.why_no_images and any(files_in(x) or files_in(y) for x, _, y in rows):
            raise RLHFError(f"A reward model is given an image, but {chat.why_no_images}.")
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
        return [(ids, [False] * len(ids)) for ids in map(self._up_to_scored_token, all_ids)]

    def _text(self, prompt: Prompt, response: str, history: Messages) -> str:
        """The whole text, with the response disguised. With a template, there is no history."""
        chat = self._chat
        if chat.tokenizer.chat_template:
            return chat.scored_text(prompt, chat.literal.disguise(response))
        if history or not isinstance(prompt, str):
            response = f"{_as_lines(history)}\n{response}"
        return _as_text(prompt) + chat.literal.disguise(response)

    def _up_to_scored_token(self, ids: list[int]) -> list[int]:
        # A stock classifier reads the last token that is not padding. Where its padding is EOS,
        # that is the token before the template's closing EOS, and it was trained on that one.
        while len(ids) > 1 and ids[-1] == self._pad_id:
            ids = ids[:-1]
        if self._source.foreign_head and not self._source.is_safe_rlhf:
            # OpenRLHF trains on a text that ends in EOS, without the template's last line break.
            tokenizer = self._chat.tokenizer
            if not tokenizer.chat_template:
                return [*ids, tokenizer.eos_token_id]
            if len(ids) > 1 and tokenizer.decode(ids[-1:]) == "\n":
                return ids[:-1]
        if self._cuts and len(ids) > self.limit:
            first = ids[:1] if ids[0] in self._chat.tokenizer.all_special_ids else []  # BOS or CLS
            return first + ids[len(first) - self.limit :]
        return ids

    def _encode_pair(self, prompt: str, response: str) -> tuple[list[int], list[bool]]:
        cut = {"truncation": True, "max_length": self.limit} if self._cuts else {}
        encoded = self._chat.tokenizer([prompt], [response], split_special_tokens=True, **cut)
        ids = encoded["input_ids"][0]
        types = encoded["token_type_ids"][0] if "token_type_ids" in encoded else [0] * len(ids)
        if max(types, default=0) > 1:
            raise RLHFError(
                f"{self._source} has more than two token types, so it can't get a pair."
            )
        return ids, [kind == 1 for kind in types]


def key_for(source: Source, option: str) -> str:
    """How the user who has named `source` sets one of its options."""
    section, dot, _ = source.setting.partition(".")
    return f"{section}.{option}" if dot else f"--{option}"


def _as_text(prompt: Prompt) -> str:
    return "\n".join(message["content"] for message in as_messages(prompt))


def _as_lines(history: Messages) -> str:
    return f"\n{well_formed(transcript(history))}" if history else ""
