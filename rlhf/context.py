"""What any job that runs models is set up with: ranks, engines, and ways to find its inputs."""

import copy
from contextlib import ExitStack
from functools import cached_property

from rlhf.config.schema import Config
from rlhf.engine.ranks import join
from rlhf.engine.runtime import Runtime
from rlhf.models.body import BodyOptions
from rlhf.models.source import Source, find_model, set_verbosity
from rlhf.models.tuning import Tuning


class Context:
    """Every method is collective. All that it takes is given back when `cleanup` closes."""

    def __init__(self, config: Config, cleanup: ExitStack) -> None:
        self.config = copy.deepcopy(config)
        self.ranks = join(config.train.timeout)
        set_verbosity(config.deepspeed.verbose)
        self._cleanup = cleanup

    @cached_property
    def runtime(self) -> Runtime:
        return Runtime(self.config, self.ranks, self._cleanup)

    def find_model(self, setting: str, path: str | None) -> Source:
        assert path is not None
        with self.ranks.together():
            return find_model(setting, path, self.config.model.trust_remote_code)

    def body_options(self, trained: bool) -> BodyOptions:
        model, lora, tuning = self.config.model, self.config.lora, None
        if trained and (model.top_layers or lora.rank):
            tuning = Tuning(model.top_layers, lora.rank, lora.alpha, lora.targets, self.config.seed)
        checkpointing = trained and model.gradient_checkpointing
        residual = self.config.numerics.fp32_residual
        return BodyOptions(self.ranks.device, residual, checkpointing, model.fast_paths, tuning)
