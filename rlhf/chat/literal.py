"""Tokenize a text with parts that a model or a tool wrote, which may spell a special token's name.

A tokenizer turns such a name into the special token. A policy could use that to close its turn and
forge further ones for a reward model to read, and a web page could do the same to the policy.
"""

import copy
import itertools
import re
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Any

from tokenizers import AddedToken

from rlhf.chat.images import ImageTexts
from rlhf.chat.messages import well_formed
from rlhf.chat.render import ASKING, CALLING, OTHER, RESULT, Renderer, example_message
from rlhf.images.marks import has_marks

_STAND_IN = "91736402855"  # followed by five digits, it stands for a name while the text is built
_STAND_INS = re.compile(_STAND_IN + "([0-9]{5})")
MARK = _STAND_IN + "99999"  # no disguised text contains it
_ONLY_IDS = {"return_attention_mask": False, "return_token_type_ids": False}


def is_think_tag(name: str) -> bool:
    return "think" in name.lower()


def template_tags(tokenizer: Any, renderer: Renderer) -> list[str]:
    """The added tokens that a template mentions, or builds from parts such as a role's name."""
    probes = ([example_message("system", OTHER), ASKING], [ASKING, CALLING, RESULT])
    text = renderer.source + "".join(map(renderer.probe, probes))
    return [name for name in tokenizer.get_added_vocab() if name in text and not name.isalnum()]


class LiteralTokenizer:
    """`disguise` the parts that must stay ordinary text, build the whole, and take its `ids`."""

    def __init__(self, tokenizer: Any, images: ImageTexts, tags: Iterable[str] = ()) -> None:
        """The control tokens are the special ones and `tags`, which a template's turns use."""
        self._tokenizer, self._images = tokenizer, images
        tags = {*tags, images.placeholder or ""}
        self._control = {
            index: token
            for index, token in tokenizer.added_tokens_decoder.items()
            if token.content.strip() and (token.special or token.content in tags)
        }
        names = sorted((x.content for x in self._control.values()), key=len, reverse=True)
        self._names = [*names, _STAND_IN]  # a text may happen to have those digits
        self._stand_ins = {name: f"{_STAND_IN}{i:05d}" for i, name in enumerate(self._names)}
        self._pattern = re.compile("|".join(map(re.escape, self._names)))

    @property
    def names(self) -> set[str]:
        """Those that `disguise` replaces."""
        return set(self._names)

    def disguise(self, text: str, keep: Collection[str] = ()) -> str:
        """`text` with a stand-in for each control token's name that is not among `keep`."""
        return self._pattern.sub(
            lambda name: name[0] if name[0] in keep else self._stand_ins[name[0]], well_formed(text)
        )

    def disguise_all(self, value: Any) -> Any:
        """`disguise` for each text in a JSON value, such as a list of messages."""
        if isinstance(value, dict):
            return {self.disguise_all(key): self.disguise_all(x) for key, x in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self.disguise_all, value))
        return self.disguise(value) if isinstance(value, str) else value

    def starts_with_control(self, text: str) -> bool:
        return self._pattern.match(text) is not None

    def ids_of_all(self, texts: list[str], add_special_tokens: bool = False) -> list[list[int]]:
        """`ids` for each text. The tokenizer gets them in one call, and so uses every core."""
        if not texts:
            return []
        found = self._tokenizer(texts, add_special_tokens=add_special_tokens, **_ONLY_IDS)
        return [
            self.ids(text, add_special_tokens) if _STAND_IN in text or has_marks(text) else ids
            for text, ids in zip(texts, found["input_ids"], strict=True)
        ]

    def ids(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """The ids of a text whose disguised parts are to stay ordinary text."""
        expanded = self._images.expand(text)
        return expanded.with_image_ids(self._ids(expanded.text, add_special_tokens))

    def _ids(self, text: str, add_special_tokens: bool) -> list[int]:
        if _STAND_IN not in text:
            return self._tokenizer(text, add_special_tokens=add_special_tokens)["input_ids"]
        tokens = self._tokenizer(
            text, add_special_tokens=add_special_tokens, return_offsets_mapping=True
        )
        # The real control tokens stay. Between them, text with a stand-in is tokenized again.
        ids: list[int] = []
        between: list[int] = []
        position = 0
        for token, (start, end) in zip(tokens["input_ids"], tokens["offset_mapping"], strict=True):
            if not self._is_control(token):
                between.append(token)
                continue
            # A token that the tokenizer added has no place in the text. After words, it is the end.
            stretch = text[position : start if end else None]
            ids += [*self._restored(stretch, between), token]
            between, position = [], end
        return ids + self._restored(text[position:], between)

    def _restored(self, text: str, ids: list[int]) -> list[int]:
        """The `ids` of `text`, or new ones if it has stand-ins to turn back into names."""
        if not ids or _STAND_IN not in text:
            return ids
        return self._as_text(_STAND_INS.sub(self._name_for, text))

    def _is_control(self, token: int) -> bool:
        return token in self._control and token != self._tokenizer.unk_token_id

    def _name_for(self, stand_in: re.Match[str]) -> str:
        index = int(stand_in[1])
        return self._names[index] if index < len(self._names) else stand_in[0]

    def _as_text(self, text: str) -> list[int]:
        ids: list[int] = []
        for token in self._plain.encode(text, add_special_tokens=False, split_special_tokens=True):
            if self._is_control(token):  # the ordinary vocabulary has the name too, so spell it
                letters = list(self._control[token].content)
                spelled = self._plain(letters, add_special_tokens=False)["input_ids"]
                ids += itertools.chain.from_iterable(spelled)
            else:
                ids.append(token)
        return ids

    @cached_property
    def _plain(self) -> Any:
        """A tokenizer in which every control token is special, since only those can be split."""
        ordinary = [token.content for token in self._control.values() if not token.special]
        if not ordinary:
            return self._tokenizer
        tokenizer = copy.deepcopy(self._tokenizer)
        tokenizer.backend_tokenizer.add_special_tokens(
            [AddedToken(x, special=True) for x in ordinary]
        )
        return tokenizer
