"""A language model that answers the prompts of `rlhf eval` and `rlhf generate`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from rlhf.config.schema import RLConfig, eval_temperature
from rlhf.data.examples import Examples
from rlhf.environments.finding import data_options
from rlhf.environments.spec import EnvironmentSpec
from rlhf.episodes import Rollout
from rlhf.errors import RLHFError
from rlhf.inference.job import InferenceJob
from rlhf.inputs import load_data
from rlhf.models.loading.source import Source
from rlhf.models.policy import Policy, require_policy
from rlhf.rewards.mixture import MixtureSpec
from rlhf.rollout.collector import CollectorSpec
from rlhf.runtime import ModelSpec, Runtime
from rlhf.tracking.terminal import progress


class GeneratorSpec:
    """Validates a model and tokenizes its prompts, without loading the weights."""

    def __init__(
        self,
        job: InferenceJob,
        config: RLConfig,
        source: Source,
        environments: EnvironmentSpec | None,
        rows: Any = None,
    ) -> None:
        """`rows` holds prompts from the command line. If it is None, `config.data` is read."""
        require_policy(source)
        self.config, self.source = config, source
        with job.ranks.together():
            data = load_data(
                config, source, {"train": rows}, setting="--data", **data_options(environments)
            )
        job.image_tokens = max(job.image_tokens, data.image_tokens)
        self.summary, self.chat = data.summary, data.chat
        self.examples: Examples = data.eval or data.train
        if held_out := job.held_out(source, data.chat.tools):
            counts = [origin in held_out for origin in self.examples.origins]
            if not any(counts):
                raise RLHFError(f"No row that the run held out has a prompt that fits {source}.")
            self.examples = replace(self.examples, index=self.examples.index[counts])
        self.collector = CollectorSpec(config, data, environments)
        self.longest_row = self.collector.longest_row
        build = partial(Policy.load, source, temperature=eval_temperature(config))
        self.model = ModelSpec(
            "model", source, "language", build, samples=True, has_turns=environments is not None
        )

    def load(self, runtime: Runtime, rewards: Iterable[MixtureSpec]) -> "Generator":
        """`rewards` will score its episodes."""
        return Generator(self, runtime, any(reward.reads_environments for reward in rewards))


class Generator:
    def __init__(
        self, spec: GeneratorSpec, runtime: Runtime, leaves_environments_open: bool
    ) -> None:
        self.spec, self.engine = spec, runtime.load_frozen(spec.model)
        self._runtime = runtime
        self._collector = spec.collector.load(runtime, self.engine, leaves_environments_open)

    def answer(self, rows: Sequence[int], samples: int = 1) -> Iterator[tuple[int, Rollout]]:
        """Sample a group for each of these `rows` of the examples, a batch at a time. Collective.

        With each batch comes the position in `rows` of its first prompt, which is its group 0.
        A response's random numbers depend only on the seed and on its index among all responses.
        """
        config = self.spec.config
        size = max(config.train.batch_size // samples, 1)
        starts = range(0, len(rows), size)
        has_bar = self.engine.ranks.is_main and len(starts) > 1
        with self.engine.model.frozen(len(starts) * config.rollout.new_tokens):
            for start in progress(starts, self.spec.source.path, has_bar):
                prompts = self.spec.examples.prompts(rows[start : start + size])
                rollout = self._collector.collect(
                    prompts, [config.seed], samples, start, may_be_empty=start > 0
                )
                if len(rollout):
                    self._runtime.count_tokens(len(rollout.sequences.ids))
                    yield start, rollout
