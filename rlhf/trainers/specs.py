"""Find the model that a trainer starts from, and fit it to the trainer's data."""

import logging
from dataclasses import replace
from functools import partial

import pyarrow.compute

from rlhf.chat.messages import with_system
from rlhf.data.prepare import Data
from rlhf.images.table import FIRST_IMAGE_ID
from rlhf.models.loading.source import Source
from rlhf.models.policy import Policy, require_policy
from rlhf.run import Run
from rlhf.runtime import ModelSpec

log = logging.getLogger(__name__)


def policy_and_data(run: Run, temperature: float | None = None) -> tuple[ModelSpec[Policy], Data]:
    """The language model at `model.path`, and its data. Give a `temperature` if it samples."""
    source = run.find_model("model.path", run.config.model.path)
    require_policy(source)
    data = run.load_data(source)
    return policy_spec(run, source, data, temperature), data


def policy_spec(
    run: Run, source: Source, data: Data, temperature: float | None
) -> ModelSpec[Policy]:
    source = fit_to_data(run, source, data)
    build, samples = partial(Policy.load, source, temperature=temperature or 1.0), bool(temperature)
    optimizer = run.config.optimizer
    return ModelSpec("policy", source, "language", build, optimizer=optimizer, samples=samples)


def fit_to_data(run: Run, source: Source, data: Data) -> Source:
    """`source`, with embeddings for the tokenizer's new tokens if the run uses any of them.

    Many tokenizers have a pad or image token beyond the embeddings. While the data has no such
    token, the model keeps its shape. The result also lists the added tokens that the run uses.
    """
    tokenizer = data.chat.tokenizer
    vocab_size = max(tokenizer.get_vocab().values()) + 1
    is_partly_frozen = run.config.lora.rank or run.config.model.top_layers
    if source.keeps_vocabulary or (vocab_size <= source.vocab_size and not is_partly_frozen):
        return source
    used = tokens_in(data)
    if run.config.data_kind == "prompts":  # the policy has to be able to end a response
        used.update(token for token in data.chat.stop_ids if token < vocab_size)
        if not data.train:  # a program will give the rows, which have the template's tokens
            used.update(data.chat.prompt_ids(with_system("?", data.chat.system)))
    new = sorted(token for token in used if token >= source.vocab_size)
    if new:
        log.info(
            "The data uses tokens that %s has no embeddings for, such as %s. Its vocabulary grows "
            "from %d to %d tokens.",
            source,
            tokenizer.convert_ids_to_tokens(new[0]),
            source.vocab_size,
            vocab_size,
        )
        source = source.with_vocab_size(vocab_size)
    added = {token: text for text, token in tokenizer.get_added_vocab().items() if token in used}
    return replace(source, added_tokens=added)


def tokens_in(data: Data) -> set[int]:
    tokens: set[int] = set()
    for examples in filter(None, [data.train, data.eval]):
        for column in {"ids", "rejected"} & set(examples.store.column_names):
            for rows in examples.store.column(column).chunks:
                ids = pyarrow.compute.unique(rows.flatten()).to_numpy().astype("int64")
                tokens.update(ids[ids < FIRST_IMAGE_ID].tolist())
    return tokens
