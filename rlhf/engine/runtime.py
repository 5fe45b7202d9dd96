"""Make the engines of one run."""

import gc
import logging
from contextlib import ExitStack
from typing import Any, Protocol, TypeVar

import torch
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from rlhf.config.schema import Config
from rlhf.config.sections import OptimizerConfig
from rlhf.engine import memory, patches
from rlhf.engine.backends import Frozen, Replicated, Zero
from rlhf.engine.engine import Engine, M, Model, TrainedEngine
from rlhf.engine.ranks import Ranks
from rlhf.engine.settings import deepspeed_settings
from rlhf.engine.split import Limits
from rlhf.engine.update import Updater
from rlhf.precision.dtypes import NAMES, body_dtype
from rlhf.precision.scaling import LossScale

log = logging.getLogger(__name__)

_E = TypeVar("_E", bound=Engine[Any])
_M = TypeVar("_M", bound=Model, covariant=True)


class Loader(Protocol[_M]):
    def __call__(self, dtype: torch.dtype) -> _M: ...


class Runtime:
    """The ranks, the dtype and the engines of a run."""

    def __init__(self, config: Config, ranks: Ranks, cleanup: ExitStack) -> None:
        patches.start(config.deepspeed.verbose)
        # cuDNN's attention has returned NaN for padded bf16 batches.
        torch.backends.cuda.enable_cudnn_sdp(False)
        self.ranks, self.progress = ranks, (0, 0)  # the step, and how many the run has
        self.dtype = body_dtype(config.precision, ranks.device)
        self.update = Updater(config.numerics.max_skipped_steps)
        self.trained: list[TrainedEngine[Any]] = []
        self._engines: list[Engine[Any]] = []
        self._config, self.on_close = config, cleanup.callback
        self._unsized = False
        self.on_close(self._close)
        if ranks.device.type == "cpu":
            memory.keep_freed_memory()
        else:
            gc.collect()  # an earlier run's engines hold cycles, and those hold GPU memory
        if config.numerics.tf32:
            self._allow_tf32()
        if ranks.device.type == "cpu" and self.dtype == torch.float16:
            log.warning("fp16 is emulated on a CPU. Overflows are real, but it is slow.")

    def frozen(self, name: str, load: Loader[M]) -> Engine[M]:
        model = self._load(load, self.dtype)
        backend = Frozen(model.module, self._config.deepspeed, self.dtype, self.ranks.device)
        return self._adopt(Engine(name, model, backend, self.ranks))

    def trainable(
        self, name: str, load: Loader[M], stored: torch.dtype | None, optimizer: OptimizerConfig
    ) -> TrainedEngine[M]:
        """`stored` is the dtype on disk: the master weights start from those values, unrounded."""
        model = self._load(load, self.dtype if stored == self.dtype else torch.float32)
        zero = self._config.deepspeed
        kind = Zero if zero.stage else Replicated
        backend = kind(model.module, optimizer, zero, self.dtype, self.ranks.device)
        scale = LossScale(self._config.numerics.initial_loss_scale)
        needed = scale if self.dtype == torch.float16 else None
        engine = TrainedEngine(name, model, backend, self.ranks, needed)
        self.trained.append(engine)
        return self._adopt(engine)

    def release(self, engine: Engine[Any]) -> None:
        """Give a frozen model's memory back before the run ends."""
        self._engines.remove(engine)
        engine.close()

    def size_micro_batches(self) -> None:
        """Call this once all models are loaded: it shares out the memory that they have left."""
        config, ranks = self._config, self.ranks
        if not self._unsized:
            return
        free = min(ranks.gather(memory.free_bytes(ranks.device))) - sum(
            engine.footprint.training_state(config.deepspeed, ranks.size) for engine in self.trained
        )
        # One budget for all models: a policy and its reference then see the same shapes.
        per_token = max(
            engine.footprint.activations(self.dtype, config.model.gradient_checkpointing)
            for engine in self.trained or self._engines
        )
        tokens = config.train.micro_batch_tokens or memory.CPU_MICRO_BATCH_TOKENS
        if ranks.device.type == "cuda" and not config.train.micro_batch_tokens:
            tokens = memory.tokens_that_fit(free, per_token)
            log.info("The free memory allows train.micro_batch_tokens=%d.", tokens)
        self._unsized = False
        for engine in self._engines:
            # Without flash attention, a packed model still pads inside its attention.
            padded = 2 * tokens if engine.model.is_packed else tokens
            engine.limits = Limits(config.train.micro_batch_size, tokens, padded)

    def begin_step(self, step: int, total: int) -> float:
        """Returns the learning rate of the first model."""
        self.progress = (step, total)
        for engine in self._engines:
            engine.step_number = step
        rates = [engine.set_lr(step, total) for engine in self.trained]
        return rates[0]

    def metrics(self) -> dict[str, float]:
        metrics = self.update.metrics()
        for index, engine in enumerate(self.trained):
            if engine.loss_scale:
                name = f"{engine.name}_loss_scale" if index else "loss_scale"
                metrics[f"precision/{name}"] = engine.loss_scale.value
        return metrics

    @property
    def layout(self) -> dict[str, Any]:
        """What decides how a checkpoint's tensors are cut into files."""
        stage = self._config.deepspeed.stage
        offload = self._config.deepspeed.offload_optimizer
        return {
            "ranks": self.ranks.size,
            "stage": stage,
            "offload": offload,
            "dtype": NAMES[self.dtype],
        }

    def _adopt(self, engine: _E) -> _E:
        self._engines.append(engine)
        self._unsized = True
        return engine

    def _close(self) -> None:
        while self._engines:
            self._engines.pop().close()

    def _allow_tf32(self) -> None:
        if self.ranks.device.type != "cuda":
            log.info("numerics.tf32 is for GPUs. This CPU's fp32 products stay exact.")
            return
        products = torch.backends.cuda.matmul
        self.on_close(setattr, products, "fp32_precision", products.fp32_precision)
        products.fp32_precision = "tf32"

    def _load(self, load: Loader[M], dtype: torch.dtype) -> M:
        """While an HfDeepSpeedConfig lives, every `from_pretrained` shards: a user's own too."""
        if self._config.deepspeed.stage < 3:
            return load(dtype)
        _sharding = HfDeepSpeedConfig(deepspeed_settings(self._config.deepspeed, dtype))
        try:
            return load(dtype)
        finally:
            unset_hf_deepspeed_config()
