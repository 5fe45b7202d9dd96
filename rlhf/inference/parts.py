"""What the commands are made from: a model that answers prompts, and rewards."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from rlhf.batch import Rollout
from rlhf.config.rewards import RewardSpec, source_name
from rlhf.config.schema import RLConfig
from rlhf.context import Context
from rlhf.data.chat import Chat
from rlhf.data.examples import Examples
from rlhf.inputs import load_data
from rlhf.models.policy import Policy, require_policy
from rlhf.models.source import Source
from rlhf.rewards.mixture import Mixture
from rlhf.rewards.parts import Part, find_parts, specs_of
from rlhf.rollout.rollouts import Rollouts, make_rules
from rlhf.tracking.terminal import progress


class Speaker:
    """A language model, with the prompts as its own template and tokenizer render them."""

    def __init__(
        self, context: Context, config: RLConfig, source: Source, rows: Any = None
    ) -> None:
        """This finds what is wrong with the inputs. It leaves the weights to `load`."""
        require_policy(source)
        self._context, self._config, self.source = context, config, source
        with context.ranks.together():
            data = load_data(config, source, {"train": rows}, setting="--data")
        self.summary = data.summary
        self.chat, self._rules = data.chat, make_rules(config.rollout, data.chat)
        self.examples: Examples = data.eval or data.train

    def load(self) -> None:
        context, settings = self._context, self._config.rollout
        options = context.body_options(trained=False)
        load = partial(Policy.load, self.source, options, temperature=settings.temperature)
        self.engine = context.runtime.frozen("model", load)
        context.runtime.size_micro_batches()
        self._rollouts = Rollouts(self.engine, settings, self._rules, self.chat)

    def release(self) -> None:
        self._context.runtime.release(self.engine)
        del self.engine, self._rollouts

    def answer(self, rows: Sequence[int], samples: int = 1) -> Iterator[Rollout]:
        """A batch at a time. A response's random numbers depend on the seed and on its place."""
        size = max(self._config.train.batch_size // samples, 1)
        starts = range(0, len(rows), size)
        has_bar = self._context.ranks.is_main and len(starts) > 1
        for start in progress(starts, self.source.path, has_bar):
            prompts = self.examples.prompts(rows[start : start + size]).repeated(samples)
            yield self._rollouts(prompts, [self._config.seed], first=start * samples)


def find_rewards(context: Context, config: RLConfig) -> list[Part]:
    specs: list[RewardSpec] = [spec for spec in specs_of(config.reward) if source_name(spec)]
    return find_parts("reward", specs, None, context.find_model)


def load_rewards(
    context: Context, parts: list[Part], columns: set[str], chat: Chat | None
) -> Mixture:
    mixture = Mixture(parts, columns, chat, context.runtime)
    mixture.load(context.body_options(trained=False))
    context.runtime.size_micro_batches()
    return mixture
