"""A run's data as its model will see it. Nothing here loads weights or starts DeepSpeed."""

from dataclasses import replace
from datetime import datetime
from typing import Any

from rlhf.chat.encoder import Chat
from rlhf.chat.templates import ENCODER, choose_template
from rlhf.chat.tool_calls import Tools
from rlhf.config.data import Columns
from rlhf.config.schema import Config, RLConfig, SamplingConfig
from rlhf.data.encode import NO_LIMIT, DataSpec
from rlhf.data.layouts.columns import Kind
from rlhf.data.prepare import Data, prepare
from rlhf.data.rules import TODAY, Rule, Rules
from rlhf.errors import RLHFError
from rlhf.models.loading.image_processor import image_processor, processor_template
from rlhf.models.loading.source import Source

_EPISODE_TOKENS = 4096


def load_chat(config: Config, source: Source, rules: Rules = TODAY) -> Chat:
    """The tokenizer of the model `source`, or that of `model.tokenizer`, with its template."""
    tokenizer = source.tokenizer(config.model.tokenizer)
    if not tokenizer.chat_template and source.is_safe_rlhf:
        tokenizer.chat_template = choose_template(tokenizer, "safe_rlhf")
    if not tokenizer.chat_template and source.is_encoder and tokenizer.sep_token:
        tokenizer.chat_template = ENCODER
    stops = source.generation_config().eos_token_id
    chat = Chat(tokenizer, stops, config.data.system, config.data.template_args)
    if not rules.has(Rule.IMAGES):
        return chat
    if not config.model.tokenizer:
        tokenizer.chat_template = processor_template(source) or tokenizer.chat_template
    return replace(chat, processor=image_processor(source, config.data.image_args))


def load_data(
    config: Config,
    source: Source,
    given: dict[str, Any],
    setting: str | None = None,
    today: datetime | None = None,
    tools: Tools = None,
    has_environment: bool = False,
    rules: Rules = TODAY,
) -> Data:
    """Read and tokenize the training and held-out rows of a run.

    Args:
        source: The model whose tokenizer and context length apply.
        given: Rows that a program passed in place of files, under "train" or "eval".
        setting: What error messages call the rows, if it is not `data.train`.
        today: The time that a chat template is told when it reads the clock. The default is now. A
            resumed run passes the time of its first start, so that its rows keep their tokens.
        tools: The JSON schemas of the run's tools, which every prompt shows.
        has_environment: The run has an environment or an agent, so a row needs no prompt. One
            without is kept with the prompt "" and no ids.
    """
    new_tokens = 0
    if isinstance(config, SamplingConfig):
        if tools or has_environment:
            set_episode_tokens(config, source)
        new_tokens = config.rollout.new_tokens
    limit = token_limit(
        source, "data.max_length", config.data.max_length, new_tokens, rules.default_limit
    )
    chat, vocab_size = load_chat(config, source, rules), source.vocab_size
    if setting is None:  # a trainer adds embeddings for tokens that only the tokenizer has
        vocab_size = max(vocab_size, max(chat.tokenizer.get_vocab().values()) + 1)
    spec = DataSpec(Kind(config.data_kind), limit, vocab_size, config.seed, setting, rules)
    chat = replace(chat, today=today or chat.today, tools=tools, has_environment=has_environment)
    return prepare(config.data, chat, spec, given)


def set_episode_tokens(config: SamplingConfig, source: Source) -> None:
    """Give `rollout.max_new_tokens` its default for several turns, which a run then stores."""
    room = _EPISODE_TOKENS
    if source.context:
        room = source.context - (config.data.max_length or source.context // 2)
    if config.rollout.max_new_tokens is None:
        least = config.env.max_turn_tokens or 1
        config.rollout.max_new_tokens = max(min(room, _EPISODE_TOKENS), least)


def load_ptx_data(config: RLConfig, source: Source, chat: Chat, rules: Rules = TODAY) -> Data:
    """Read and tokenize `ptx.data`, the SFT rows that are mixed into RL.

    They use the prompts' `chat`, but not the run's tools or the settings that describe the prompts'
    columns.
    """
    data = replace(config.data, train=config.ptx.data, eval=None, eval_share=None)
    data = replace(data, columns=Columns(), ignore_columns=[], winners=None, prompt_template=None)
    limit = token_limit(source, "ptx.max_length", config.ptx.max_length, 0, rules.default_limit)
    spec = DataSpec(Kind.SFT, limit, source.vocab_size, config.seed, "ptx.data", rules)
    chat = replace(chat, tools=None, has_environment=False)
    return prepare(data, chat, spec, {})


def token_limit(
    source: Source, setting: str, asked: int | None, new_tokens: int, default: int | None
) -> int:
    """The most tokens that a row may have. A limit that the model cannot hold is refused.

    `asked` is the value of `setting`, and `new_tokens` will be sampled after the row. If nothing
    is asked, the limit is all that the model holds, up to any `default`.
    """
    if source.context is None:
        return asked or default or NO_LIMIT
    room = source.context - new_tokens
    if (asked or 1) > room:
        values = {setting: asked, "rollout.max_new_tokens": new_tokens}
        wanted = [f"{key}={value}" for key, value in values.items() if value]
        raise RLHFError(
            f"{source} holds {source.context} tokens: too few for {' plus '.join(wanted)}."
        )
    return asked or min(room, default or room)
