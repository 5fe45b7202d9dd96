"""Where a critic starts from."""

import logging
from dataclasses import asdict, replace
from functools import partial

from rlhf.checkpoint.blueprint import note_if_not_stock
from rlhf.config.sections import CriticConfig
from rlhf.data.chat import Chat
from rlhf.engine.engine import TrainedEngine
from rlhf.errors import RLHFError
from rlhf.models.scorer import Scorer, has_score_head
from rlhf.models.source import Source
from rlhf.run import Run
from rlhf.trainers.actor import Actor

log = logging.getLogger(__name__)


def choose_critic(run: Run, config: CriticConfig, actor: Actor) -> Source:
    """A critic reads the policy's own token ids, so it has to share the policy's vocabulary."""
    policy, reward, chat = actor.source, actor.rewards.model_source, actor.data.chat
    if config.init == "auto":
        fits = reward and has_score_head(reward) and not _misfit(reward, policy, chat)
        log.info("The critic starts from the %s.", "reward model" if fits else "policy")
        return reward if reward and fits else policy
    if config.init == "policy":
        return policy
    source = reward if config.init == "reward" else run.find_model("critic.init", config.init)
    if source is None:
        raise RLHFError("critic.init=reward needs a reward model. Use critic.init=policy.")
    if misfit := _misfit(source, policy, chat):
        raise RLHFError(f"{source} can't be the critic: {misfit}. Use critic.init=policy.")
    return source


def load_critic(run: Run, config: CriticConfig, source: Source) -> TrainedEngine[Scorer]:
    note_if_not_stock(source.config)
    own = {name: value for name, value in asdict(config.optimizer).items() if value is not None}
    load = partial(Scorer.load, source, run.body_options(trained=True), seed=run.config.seed)
    return run.runtime.trainable("critic", load, source.dtype, replace(run.config.optimizer, **own))


def _misfit(critic: Source, policy: Source, chat: Chat) -> str | None:
    if not critic.is_causal:
        return "it is not a causal model"
    theirs = critic.tokenizer().get_vocab()
    differs = any(theirs.get(token) != index for token, index in chat.tokenizer.get_vocab().items())
    if differs or critic.vocab_size < policy.vocab_size:
        return "its vocabulary is not the policy's"
    if critic.context and critic.context < (policy.context or 0):
        return f"it holds {critic.context} tokens, and the policy {policy.context}"
    return None
