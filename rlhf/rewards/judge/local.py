"""A judge that runs in this process, as a stock transformers model."""

import threading
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
import transformers

from rlhf.chat.calls.parts import ResponseReader
from rlhf.chat.encoder import Chat
from rlhf.chat.templates import set_template
from rlhf.errors import RLHFError
from rlhf.images.marks import has_marks
from rlhf.models.loading.source import Source, find_model
from rlhf.models.positions import longest_short_row, widest_shifted_row
from rlhf.rewards.judge.rubric import CUT_OFF, MAX_NEW_TOKENS, Verdict
from rlhf.rewards.placement import device_and_dtype

# Judges of one model share its weights. `rlhf eval` makes a judge for each model that it compares.
_loaded: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()
_generating = threading.Lock()  # those judges may be called from several threads


class LocalJudge:
    def __init__(
        self,
        model: str,
        max_new_tokens: int | None,
        batch_size: int,
        precision: str = "auto",
        device: str | torch.device | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        max_new_tokens = max_new_tokens or MAX_NEW_TOKENS
        self._device, dtype = device_and_dtype(device, precision)
        source = find_model("the judge's model", model, trust_remote_code)
        source.require_causal()
        if source.is_classifier:
            raise RLHFError(f"{source} gives scores, and writes no text. Use it as reward.model.")
        self._room = (source.context or 2**31) - max_new_tokens  # for a question
        if self._room < 1:
            raise RLHFError(
                f"{source} has a context of {source.context} tokens. Lower its max_new_tokens."
            )
        tokenizer = source.tokenizer()
        set_template(tokenizer, "auto", default="dialogue")
        self._chat = Chat(tokenizer, source.generation_config().eos_token_id)
        self._reader = ResponseReader(self._chat)
        self._model = _load(source, dtype, self._device)
        self._max_new_tokens, self._batch_size = max_new_tokens, batch_size
        # Beyond this length of a question, padding or a longer neighbour would change the verdict.
        widest = min(longest_short_row(source.config), widest_shifted_row(source.config))
        self._longest_batched = widest - max_new_tokens

    def verdicts(self, questions: Sequence[str]) -> list[Verdict]:
        if any(map(has_marks, questions)):
            raise RLHFError("A local judge reads only text. For images, give it a server's url.")
        # Special tokens' names stay text, so a response can't end the turn and forge a verdict.
        literal = self._chat.strictly_literal
        prompts = [literal.ids(self._chat.prompt_text(literal.disguise(x))) for x in questions]
        verdicts = [Verdict("", "the question is too long for the judge's context")] * len(prompts)
        rows = [row for row, ids in enumerate(prompts) if len(ids) <= self._room]
        rows.sort(key=lambda row: len(prompts[row]))  # which saves padding
        short = [row for row in rows if len(prompts[row]) <= self._longest_batched]
        size = self._batch_size
        batches = [short[start : start + size] for start in range(0, len(short), size)]
        for batch in batches + [[row] for row in rows[len(short) :]]:
            for row, ids in zip(batch, self._generate([prompts[x] for x in batch]), strict=True):
                end = next((i for i, x in enumerate(ids) if x in self._chat.stop_ids), None)
                parts = self._reader.read(prompts[row], ids[:end])
                text = parts.opened + parts.text
                verdicts[row] = Verdict(text, CUT_OFF if end is None else None, parts.answer)
        return verdicts

    def _generate(self, prompts: list[list[int]]) -> list[list[int]]:
        """Greedy continuations. One that has stopped is filled up with stop tokens."""
        stop_ids, width = self._chat.stop_ids, max(map(len, prompts))
        ids = [stop_ids[:1] * (width - len(prompt)) + prompt for prompt in prompts]
        mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        with _generating:
            output = self._model.generate(
                input_ids=torch.tensor(ids, device=self._device),
                attention_mask=torch.tensor(mask, device=self._device),
                max_new_tokens=self._max_new_tokens,
                eos_token_id=stop_ids,
                pad_token_id=stop_ids[0],
            )
        return output[:, width:].tolist()


def _load(source: Source, dtype: torch.dtype, device: torch.device) -> Any:
    key = (source.path, source.commit, source.digest(), dtype, device)
    model = _loaded.get(key)
    if model is None:
        model = _loaded[key] = source.load(source.language_model_class, dtype).to(device)
        model.generation_config = transformers.GenerationConfig()  # its own may ask for sampling
    return model
