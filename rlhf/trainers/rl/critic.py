"""A critic: a model of its own, or a value head on the policy."""

import logging
from dataclasses import asdict, replace
from functools import partial

import torch
from torch import Tensor

from rlhf.chat.encoder import Chat
from rlhf.checkpoint.blueprint import note_if_not_stock
from rlhf.config.rl import CostCriticConfig, CriticConfig, PPOUpdateConfig
from rlhf.engine.engine import TrainedEngine
from rlhf.episodes import Rollout
from rlhf.errors import RLHFError
from rlhf.metrics import LossOutput, distribution, measure
from rlhf.models.loading.source import Source
from rlhf.models.policy import Policy
from rlhf.models.score_head import NewHead
from rlhf.models.scorer import Scorer, has_head
from rlhf.objectives.advantages import explained_variance, gae
from rlhf.precision import value_loss
from rlhf.precision.statistics import stats_of_mean
from rlhf.run import Run
from rlhf.runtime import ModelSpec
from rlhf.trainers.rl.actor import Actor, ActorSpec
from rlhf.trainers.rl.experience import Minibatches, PaddedExperience

log = logging.getLogger(__name__)


class CriticSpec:
    """Chooses the model that a critic starts from, without loading weights."""

    def __init__(
        self, run: Run, actor: ActorSpec, signal: str, config: CriticConfig | CostCriticConfig
    ) -> None:
        """`signal` is what the critic predicts: "reward" or "cost"."""
        self._prefix = "" if signal == "reward" else f"{signal}_"
        self.models: list[ModelSpec[Scorer]] = []  # none for a value head on the policy
        if isinstance(config, CriticConfig) and config.shared:
            return
        name = f"{self._prefix}critic"
        source = _starting_model(run, actor, signal, name, config.init)
        note_if_not_stock(source.config)
        overrides = {
            key: value for key, value in asdict(config.optimizer).items() if value is not None
        }
        build = partial(Scorer.load, source, new=NewHead(run.config.seed, role="critic"))
        optimizer = replace(run.config.optimizer, **overrides)
        self.models.append(ModelSpec(name, source, "score", build, optimizer=optimizer))

    def load(self, actor: Actor, ppo: PPOUpdateConfig) -> "Critic":
        engine = actor.runtime.load_trained(self.models[0]) if self.models else None
        return Critic(actor, engine, self._prefix, ppo)


class Critic:
    """Estimates each token's value, turns rewards into advantages, and has the value loss."""

    def __init__(
        self, actor: Actor, engine: TrainedEngine[Scorer] | None, prefix: str, ppo: PPOUpdateConfig
    ) -> None:
        """Without an `engine`, it is the policy's value head. Its metrics start with `prefix`."""
        self._actor, self.engine, self._ppo = actor, engine, ppo
        self._prefix, self._name = prefix, f"{prefix}critic"

    @property
    def is_value_head(self) -> bool:
        return self.engine is None

    def estimate(
        self, rollout: Rollout, rewards: Tensor, minibatches: Minibatches
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The values of the rollout's tokens, and GAE's advantages and returns. All are [N]."""
        sequences, first_epoch = rollout.sequences, minibatches.first_epoch
        if self.engine is None:
            values = self._actor.policy.infer_tokens(sequences, Policy.values, first_epoch)
        else:
            values = self.engine.infer_tokens(sequences, Scorer.values, first_epoch)
        lengths = sequences.response_lengths  # each branch is a trajectory
        return values, *gae(rewards, values, lengths, self._ppo.gamma, self._ppo.lam)

    def separate_critic_loss(self, model: Scorer, batch: PaddedExperience) -> LossOutput:
        """The loss of a critic that is a model of its own."""
        return self.loss(model.values(batch.sequences), batch)

    def loss(self, values: Tensor, batch: PaddedExperience) -> LossOutput:
        """The weighted value loss of one micro-batch, given the current `values` [B, R]."""
        assert batch.values is not None and batch.returns is not None
        ppo, mask = self._ppo, batch.mask
        loss = value_loss(values, batch.values, batch.returns, mask, ppo.value_clip)
        clipped = (values - batch.values).abs() > (ppo.value_clip or torch.inf)
        metrics = {
            f"{self._name}/value_loss": stats_of_mean(loss, batch.count),
            f"{self._name}/clip_fraction": measure(clipped, mask),
        }
        return LossOutput(ppo.value_coef * loss, metrics)

    def metrics(self, values: Tensor, returns: Tensor) -> dict[str, float]:
        """Statistics of a whole rollout's values and returns [N], from before training on it."""
        return {
            f"{self._name}/explained_variance": explained_variance(values, returns),
            **distribution(f"{self._prefix}values", measure(values)),
            **distribution(f"{self._prefix}returns", measure(returns)),
        }


def _starting_model(run: Run, actor: ActorSpec, signal: str, name: str, init: str) -> Source:
    """The model that `init` names. It reads the policy's token ids, so needs its vocabulary."""
    policy, chat = actor.source, actor.data.chat
    scorer, setting = actor.signals[signal].model_source, f"{name}.init"
    if init == "auto":
        fits = scorer and has_head(scorer) and not _why_unfit(scorer, policy, chat)
        start = f"{signal} model" if fits else "policy"
        log.info("The %s starts from the %s.", name.replace("_", " "), start)
        return scorer if scorer and fits else policy
    if init == "policy":
        return policy
    source = scorer if init == signal else run.find_model(setting, init)
    if source is None:
        raise RLHFError(f"{setting}={signal} needs a {signal} model. Use {setting}=policy.")
    if problem := _why_unfit(source, policy, chat):
        raise RLHFError(f"{source} can't be the critic: {problem}. Use {setting}=policy.")
    return source


def _why_unfit(critic: Source, policy: Source, chat: Chat) -> str | None:
    if not critic.is_causal:
        return "it is not a causal model"
    theirs = critic.tokenizer().get_vocab()
    differs = any(theirs.get(token) != index for token, index in chat.tokenizer.get_vocab().items())
    if differs or critic.vocab_size < policy.vocab_size:
        return "its vocabulary is not the policy's"
    if critic.context and critic.context < (policy.context or 0):
        return f"it holds {critic.context} tokens, and the policy {policy.context}"
    return None
