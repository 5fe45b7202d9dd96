"""Load a job's models into engines, as its memory plan says."""

import gc
import logging
import os
import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Generic

import psutil
import torch
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from rlhf.config.schema import Config
from rlhf.engine import memory, patches
from rlhf.engine.backends import Backend, Frozen, Replicated, Zero, ZeroReducingOnce
from rlhf.engine.engine import Engine, M, TrainedEngine
from rlhf.engine.groups import group_of
from rlhf.engine.ranks import Ranks
from rlhf.engine.recovery import MemoryBudget
from rlhf.engine.router_loss import EngineWithRouterLoss
from rlhf.engine.settings import deepspeed_settings
from rlhf.engine.update import Updater
from rlhf.models.classes import blocks
from rlhf.models.fp32_weights import keep_body_weights_in_fp32
from rlhf.models.install.options import BodyOptions
from rlhf.models.install.setup import OVERFLOWS
from rlhf.models.tuning.parts import Tuning
from rlhf.models.tuning.quantize import quantize
from rlhf.planning.models import ModelUse
from rlhf.planning.numerics import NumericsChoices
from rlhf.planning.parallel import SEQUENCE, give_up
from rlhf.planning.plan import MemoryPlan, replan
from rlhf.precision.dtypes import NAMES, body_dtype
from rlhf.precision.scaling import LossScale

log = logging.getLogger(__name__)

# What the budget takes from the plan.
_LIMITS = (
    "micro_batch_tokens",
    "cache_bytes",
    "rollout_rows",
    "inference_tokens",
    "tree_tokens",
    "kept_cache_tokens",
    "kept_cache_rows",
    "merge_adapters",
)


@dataclass(frozen=True, eq=False)
class ModelSpec(ModelUse, Generic[M]):
    """A model that a job will load. `build` reads its weights, in the dtype that it is given."""

    build: Callable[[BodyOptions, torch.dtype], M]


class Runtime:
    """The engines of a job, with the ranks, the dtype and the memory budget that they share."""

    def __init__(
        self,
        config: Config,
        ranks: Ranks,
        plan: MemoryPlan,
        numerics: NumericsChoices,
        cleanup: ExitStack,
    ) -> None:
        """Use `make_runtime` of the job. The engines are released when `cleanup` closes."""
        # cuDNN's attention has returned NaN for padded bf16 batches.
        torch.backends.cuda.enable_cudnn_sdp(False)
        self._config, self.ranks, self.plan, self.numerics = config, ranks, plan, numerics
        self.dtype = body_dtype(config.precision, ranks.device)
        limits = {name: getattr(plan, name) for name in _LIMITS}
        self.budget = MemoryBudget(micro_batch_size=config.train.micro_batch_size, **limits)
        self.updater = Updater(config.numerics.max_skipped_steps)
        self.progress = (0, 0)  # the step, and how many the run has
        self._engines: dict[ModelSpec[Any], Engine[Any]] = {}
        self._announced: set[str] = set()
        cleanup.callback(self._close)
        if ranks.device.type == "cpu":
            memory.keep_freed_memory()
        if ranks.device.type == "cuda" and plan.deepspeed.offload_optimizer:
            _use_own_cores(cleanup)
        if config.numerics.tf32:
            _allow_tf32(ranks.device, cleanup)
        if plan.tensor_parallel > 1 and any(map(numerics.exact, numerics.models)):
            log.info(
                "numerics.exact=auto stays off, since rollout.tensor_parallel splits the sums."
            )
        if ranks.device.type == "cpu" and self.dtype == torch.float16:
            log.info("fp16 on a CPU overflows as it would on a GPU, and is no faster than fp32.")

    def load_frozen(self, spec: ModelSpec[M]) -> Engine[M]:
        """The engine of a model that is only read. Each spec is loaded once. Collective."""
        if spec not in self._engines:
            model = self._build(spec, self.dtype)
            backend = Frozen(
                model.module, self.plan.sharding_of(spec), self.dtype, self.ranks.device
            )
            self._allow_tiles(spec, model, backend)
            self._add(spec, Engine(spec.name, model, backend, self.ranks, self.budget))
        return self._engines[spec]

    def load_trained(self, spec: ModelSpec[M]) -> TrainedEngine[M]:
        """The engine of a model with an optimizer. Collective."""
        assert spec.optimizer is not None
        # The master weights start from the stored values, so those must not be rounded first.
        model = self._build(spec, self.dtype if spec.source.dtype == self.dtype else torch.float32)
        if self._config.model.quantize:
            quantize(model.module, spec.source, self.dtype, self.ranks.device)
        backend = self._backend_class()(
            model.module, spec.optimizer, self.plan.deepspeed, self.dtype, self.ranks.device
        )
        self._allow_tiles(spec, model, backend)
        scale = None
        if self.dtype == torch.float16:
            scale = LossScale(self._config.numerics.initial_loss_scale)
        has_router_loss = hasattr(model, "body") and model.body.router_loss
        engine_class = EngineWithRouterLoss if has_router_loss else TrainedEngine
        engine = engine_class(spec.name, model, backend, self.ranks, self.budget, scale)
        self._add(spec, engine)
        return engine

    def release(self, spec: ModelSpec[Any]) -> None:
        """Give a frozen model's memory back before the job ends."""
        self._engines.pop(spec).close()
        gc.collect()

    @property
    def engines(self) -> list[Engine[Any]]:
        return list(self._engines.values())

    @property
    def trained(self) -> list[TrainedEngine[Any]]:
        """The trained engines, in the order of loading. The first holds the run's main model."""
        return [engine for engine in self.engines if isinstance(engine, TrainedEngine)]

    def begin_step(self, step: int, total: int) -> float:
        """Set every model's learning rate for this step. Returns that of the first."""
        self.progress = (step, total)
        for engine in self.engines:
            engine.step_number = step
        rates = [engine.set_lr(step, total) for engine in self.trained]
        return rates[0]

    def count_tokens(self, tokens: int) -> None:
        """Record that the models have run on this many more tokens, on all ranks together."""
        self.numerics.tokens += tokens
        for engine in self.engines:
            self._compile_if_worthwhile(engine)

    def metrics(self) -> dict[str, float]:
        metrics = self.updater.metrics()
        for index, engine in enumerate(self.trained):
            if engine.loss_scale:
                name = f"{engine.name}_loss_scale" if index else "loss_scale"
                metrics[f"precision/{name}"] = engine.loss_scale.value
        return metrics

    @property
    def sharding(self) -> dict[str, Any]:
        """The settings that decide how a checkpoint's tensors are split into files."""
        return {
            "ranks": self.ranks.size,
            "stage": self.plan.deepspeed.stage,
            "offload": self.plan.deepspeed.offload_optimizer,
            "dtype": NAMES[self.dtype],
        }

    def plan_to_save(self) -> dict[str, Any]:
        """The plan, with the budget as it stands now: running out of memory lowers it."""
        limits = {name: getattr(self.budget, name) for name in _LIMITS}
        limits["keep_graphs"] = bool(limits.pop("kept_cache_tokens"))
        del limits["kept_cache_rows"]
        return self.plan.to_json() | limits

    def _add(self, spec: ModelSpec[Any], engine: Engine[Any]) -> None:
        """Keep a new engine, and act on what `auto` has chosen for its model."""
        self._engines[spec] = engine
        self._split_rows(spec, engine)
        self._announce(engine)
        self._compile_if_worthwhile(engine)
        if spec.samples:
            self.numerics.record_exact(engine.model.body.backend.is_exact)
        plan = replan(self.plan, self._config, self.numerics.models, self.ranks)
        if plan is not self.plan:
            self.plan = plan
            for name in _LIMITS:
                setattr(self.budget, name, getattr(plan, name))

    def _allow_tiles(self, spec: ModelSpec[Any], model: Any, backend: Backend) -> None:
        if self.plan.tiles and self.plan.sharding_of(spec).stage == 3 and spec.source.is_causal:
            patches.gather_by_block(backend.ds_engine, blocks(model.body.module))

    def _split_rows(self, spec: ModelSpec[Any], engine: Engine[Any]) -> None:
        """The plan has ruled out what a model's config shows, and this the rest."""
        if self.plan.sequence_parallel == 1 or not spec.source.is_causal:
            return
        if not engine.splits_packed:
            reason = next(filter(None, self.ranks.gather(engine.model.installed.why_padded)))
            # After an overflow the run goes on, to say in which layer it is.
            is_required = bool(self._config.deepspeed.sequence_parallel) and reason != OVERFLOWS
            give_up(spec.source.config, SEQUENCE, reason, is_required)
            self.plan = replace(
                self.plan, sequence_parallel=1
            )  # a teacher runs as its student does
        for other, loaded in self._engines.items():
            if other.source.is_causal:
                loaded.group = group_of(self.ranks, self.plan.sequence_parallel)

    def _announce(self, engine: Engine[Any]) -> None:
        """A line for the first model, and for any that has other kernels."""
        kernels = engine.model.installed.describe()
        if kernels not in self._announced:
            self._announced.add(kernels)
            where = f"{self.ranks.describe()}, in {NAMES[self.dtype]}"
            log.info("The %s runs as %s. Kernels: %s.", engine.name, where, kernels)

    def _compile_if_worthwhile(self, engine: Engine[Any]) -> None:
        """Once the time lost without compiling is about what compiling takes.

        That is counted in tokens, and not timed, so a resumed run starts at the same step.
        """
        config = engine.model.module.config.get_text_config()
        installed, tokens = engine.model.installed, self.numerics.tokens / self.ranks.size
        if installed.formulas and installed.backend.compile_if_worthwhile(
            tokens * len(blocks(engine.model.module)) * config.hidden_size
        ):
            log.info("The %s now uses torch.compile. Its first use takes a while.", engine.name)

    def _backend_class(self) -> type[Replicated | Zero]:
        if self.plan.deepspeed.stage == 0:
            return Replicated
        return ZeroReducingOnce if self.plan.reduces_once(self.ranks.size) else Zero

    def _build(self, spec: ModelSpec[M], dtype: torch.dtype) -> M:
        zero = self.plan.sharding_of(spec)
        if spec.trained or zero.stage == 3 or self.plan.sequence_parallel > 1:
            patches.start(self._config.deepspeed.verbose)
        options, kept = self._body_options(spec), spec.source.fp32_weights(self.dtype)
        if zero.stage < 3:
            model = spec.build(options, dtype)
        else:
            if kept and zero.offload_parameters:
                dtype = torch.float32  # DeepSpeed loads offloaded weights all in one dtype
            settings = deepspeed_settings(zero, dtype)
            settings["data_types"]["keep_in_fp32_modules"] = [f"{re.escape(x)}$" for x in kept]
            # While this object exists, every `from_pretrained` shards its model, even in user code.
            _sharding = HfDeepSpeedConfig(settings)
            try:
                model = spec.build(options, dtype)
            finally:
                unset_hf_deepspeed_config()
        if kept:
            keep_body_weights_in_fp32(model.module, kept, patches.whole_in_fp32)
        return model

    def _body_options(self, spec: ModelSpec[Any]) -> BodyOptions:
        model, trained = self._config.model, spec.trained
        is_from_model_path = trained and spec.source.setting == "model.path"
        return BodyOptions(
            self.ranks.device,
            fp32_residual=self._config.numerics.fp32_residual,
            gradient_checkpointing=trained and self.plan.gradient_checkpointing,
            fast_paths=model.fast_paths,
            tuning=Tuning.of(self._config) if trained else None,
            router_loss_coef=model.router_loss_coef if is_from_model_path else None,
            exact=self.plan.tensor_parallel == 1 and self.numerics.exact(spec),
            fp32_attention=self.numerics.fp32_attention(spec),
            tiles=self.plan.tiles,
            offload_activations=trained and self.plan.offload_activations,
            samples=spec.samples,
        )

    def _close(self) -> None:
        while self._engines:
            self._engines.popitem()[1].close()


def _use_own_cores(cleanup: ExitStack) -> None:
    """For an offloaded AdamW. torchrun leaves each of several ranks a single thread."""
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if "TORCHELASTIC_RUN_ID" in os.environ and local_ranks > 1 and torch.get_num_threads() == 1:
        cleanup.callback(torch.set_num_threads, 1)
        torch.set_num_threads(max(len(psutil.Process().cpu_affinity()) // local_ranks, 1))


def _allow_tf32(device: torch.device, cleanup: ExitStack) -> None:
    if device.type != "cuda":
        log.info("numerics.tf32 is for GPUs. This CPU's fp32 matmuls stay exact.")
        return
    matmuls = torch.backends.cuda.matmul
    cleanup.callback(setattr, matmuls, "fp32_precision", matmuls.fp32_precision)
    matmuls.fp32_precision = "tf32"
