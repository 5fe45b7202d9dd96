"""The ways in which DeepSpeed holds a model: frozen, at stage 0, or sharded by ZeRO."""

import copy
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rlhf.config.sections import DeepSpeedConfig, OptimizerConfig
from rlhf.engine import patches
from rlhf.engine.gradients import GradientSum
from rlhf.engine.optimizers.adamw import GatedAdamW
from rlhf.engine.optimizers.kinds import OPTIMIZERS
from rlhf.engine.settings import deepspeed_settings

_NORM_PIECE = 1024  # elements: few enough that their norm is accurate in fp32


class Backend(Protocol):
    ds_engine: Any  # DeepSpeed's own engine

    def run_pass(self, forward: Callable[[], Tensor]) -> Tensor:
        """Call `forward`, which may use any parts of the model, as one forward pass."""

    def gathered(self) -> AbstractContextManager[None]: ...

    def close(self) -> None: ...


class TrainedBackend(Backend, Protocol):
    optimizer: GatedAdamW
    passes_communicate: bool  # whether a forward or backward pass makes a collective call

    def backward(self, loss: Tensor, scale: float) -> None:
        """Add the gradient of `loss`. `scale` is the fp16 loss scale, or 1 in other dtypes."""

    def discard_gradients(self) -> None:
        """Forget the backward passes since the last step.

        It must not be called if `passes_communicate` is true.
        """

    def step(self, apply: bool) -> float:
        """Apply the gradients if `apply`, and clear them. Collective.

        Returns their norm before clipping. It is finite if, and only if, the weights changed.
        """

    def master(self, name: str) -> Tensor:
        """The whole fp32 master copy of a parameter. Collective."""

    def set_master(self, name: str, value: Tensor) -> None: ...

    def flat_masters(self) -> list[Tensor]:
        """This rank's master weights, as the tensors that the optimizer steps."""

    def copy_masters_to_model(self) -> None:
        """Copy the master weights into the 16-bit weights that passes use."""


class _Root(nn.Module):
    """The module that DeepSpeed is given. Its forward pass calls any function that uses the model.

    ZeRO-3 has to see where a pass begins and ends, and our passes don't call the model's `forward`.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, forward: Callable[[], Tensor]) -> Tensor:
        return forward()

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Leaves out frozen weights. DeepSpeed would keep a tied one, under its second name."""
        state = super().state_dict(*args, **kwargs)
        for name, parameter in self.named_parameters(remove_duplicate=False):
            if not parameter.requires_grad:
                del state[name]
        return state


class Frozen:
    """A model that is not trained. Only stage 3 shards it, so only then is DeepSpeed involved."""

    def __init__(
        self, model: nn.Module, zero: DeepSpeedConfig, dtype: torch.dtype, device: torch.device
    ) -> None:
        _cast_in_place(model.requires_grad_(False), dtype)
        self.ds_engine = None
        if zero.stage == 3:
            self.ds_engine = _initialize(model, None, deepspeed_settings(zero, dtype), device)
        else:
            model.to(device)

    def run_pass(self, forward: Callable[[], Tensor]) -> Tensor:
        return forward() if self.ds_engine is None else patches.run_pass(self.ds_engine, forward)

    def gathered(self) -> AbstractContextManager[None]:
        return nullcontext() if self.ds_engine is None else patches.gathered(self.ds_engine)

    def close(self) -> None:
        if self.ds_engine is not None:
            self.ds_engine.destroy()


class Zero:
    """Stages 1 to 3, where DeepSpeed keeps the master weights."""

    def __init__(
        self,
        model: nn.Module,
        config: OptimizerConfig,
        zero: DeepSpeedConfig,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        import deepspeed

        self._model, self._stage, self._fp16 = model, zero.stage, dtype == torch.float16
        self.passes_communicate = zero.stage >= 2
        was_sharded = {p for p in model.parameters() if patches.is_sharded(p)}
        unrounded = _cast_in_place(model, dtype)
        elements = patches.count_elements(model, trained_only=True)
        self.optimizer = OPTIMIZERS[config.kind](model, config)
        settings = deepspeed_settings(zero, dtype, config.max_grad_norm, elements)
        self.ds_engine = _initialize(model, self.optimizer, settings, device)
        # DeepSpeed makes its master weights from the 16-bit ones. That would round away the small
        # updates of an earlier training run, so put the stored fp32 values back.
        for parameter, value in unrounded.items():
            if parameter in was_sharded:
                deepspeed.utils.safe_set_local_fp32_param(parameter, value)
            else:
                patches.set_master(parameter, value.to(device))

    def run_pass(self, forward: Callable[[], Tensor]) -> Tensor:
        return patches.run_pass(self.ds_engine, forward)

    def gathered(self) -> AbstractContextManager[None]:
        return patches.gathered(self.ds_engine) if self._stage == 3 else nullcontext()

    def close(self) -> None:
        self.ds_engine.destroy()

    def backward(self, loss: Tensor, scale: float) -> None:
        if self._fp16:
            patches.set_loss_scale(self.ds_engine, scale)
        self.ds_engine.backward(loss)

    def discard_gradients(self) -> None:
        patches.discard_gradients(self.ds_engine)

    def step(self, apply: bool) -> float:
        self.optimizer.gate = lambda: apply
        self.ds_engine.step()
        applied = apply and self.ds_engine.was_step_applied()
        return float(self.ds_engine.get_global_grad_norm()) if applied else math.nan

    def master(self, name: str) -> Tensor:
        import deepspeed

        return deepspeed.utils.safe_get_full_fp32_param(self._model.get_parameter(name))

    def set_master(self, name: str, value: Tensor) -> None:
        patches.set_master(self._model.get_parameter(name), value)

    def flat_masters(self) -> list[Tensor]:
        return patches.flat_masters(self.ds_engine)

    def copy_masters_to_model(self) -> None:
        if self._stage < 3:  # there DeepSpeed does it as it loads them
            patches.copy_masters_to_model(self.ds_engine)


class ZeroReducingOnce(Zero):
    """Stage 2, with the gradients summed over ranks once per optimizer step, not per micro-batch.

    Each rank holds a whole fp32 gradient during the step. DeepSpeed still shards the master
    weights and the optimizer's state, and saves them as it does for any stage 2 run.
    """

    def __init__(
        self,
        model: nn.Module,
        config: OptimizerConfig,
        zero: DeepSpeedConfig,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        super().__init__(model, config, zero, dtype, device)
        self.passes_communicate, self._max_norm = False, config.max_grad_norm
        self._sums = [GradientSum(*group) for group in patches.take_over_gradients(self.ds_engine)]

    def run_pass(self, forward: Callable[[], Tensor]) -> Tensor:
        return forward()

    def close(self) -> None:
        for gradients in self._sums:
            gradients.close()
        super().close()

    def backward(self, loss: Tensor, scale: float) -> None:
        for gradients in self._sums:
            gradients.loss_scale = scale
        (loss * scale).backward()

    def discard_gradients(self) -> None:
        self._model.zero_grad()
        for gradients in self._sums:
            gradients.clear()

    def step(self, apply: bool) -> float:
        if not apply:
            self.discard_gradients()
            return math.nan
        shards = [gradients.reduce() for gradients in self._sums]
        squares = _sum_of_squares(shards)
        dist.all_reduce(squares)
        norm = squares.sqrt().item()
        if not math.isfinite(norm):
            return norm
        for master, shard in zip(self.flat_masters(), shards, strict=True):
            if self._max_norm is not None and norm > self._max_norm:
                shard.mul_(self._max_norm / (norm + 1e-6))  # as torch and DeepSpeed clip
            master.grad = shard.to(master.device)
        self.optimizer.step()
        self.optimizer.zero_grad()
        patches.copy_masters_to_model(self.ds_engine)
        return norm


class Replicated:
    """Stage 0.

    DeepSpeed's stage 0 would add a 16-bit model's gradients up in 16 bits. So it is given an fp32
    copy of the model, the master weights, and each micro-batch's gradients are added to those.
    """

    def __init__(
        self,
        model: nn.Module,
        config: OptimizerConfig,
        zero: DeepSpeedConfig,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._max_norm, self._norm, self._scale = config.max_grad_norm, math.nan, 1.0
        self.passes_communicate = False
        self._masters = model if dtype == torch.float32 else _fp32_copy(model)
        _cast_in_place(model, dtype)
        model.to(device)
        self.optimizer = OPTIMIZERS[config.kind](self._masters.to(device), config)
        settings = deepspeed_settings(zero, torch.float32)
        self.ds_engine = _initialize(self._masters, self.optimizer, settings, device)
        patches.skip_needless_reduction(self.ds_engine)
        pairs = [(model.get_parameter(name), x) for name, x in self._masters.named_parameters()]
        self._copies = [(working, master) for working, master in pairs if working is not master]
        self._hooks = [
            working.register_post_accumulate_grad_hook(partial(self._add_to_master, master))
            for working, master in self._copies
        ]

    def run_pass(self, forward: Callable[[], Tensor]) -> Tensor:
        return self.ds_engine(forward)

    def gathered(self) -> AbstractContextManager[None]:
        return nullcontext()

    def close(self) -> None:
        for hook in self._hooks:  # the garbage collector can't free a cycle through a hook
            hook.remove()
        self.ds_engine.destroy()

    def backward(self, loss: Tensor, scale: float) -> None:
        self._scale = scale
        self.ds_engine.backward(loss * scale)

    def discard_gradients(self) -> None:
        self._masters.zero_grad()
        for working, _ in self._copies:
            working.grad = None

    def step(self, apply: bool) -> float:
        self._norm = math.nan
        self.optimizer.gate = lambda: apply and self._clip_and_check()
        self.ds_engine.step()
        self.copy_masters_to_model()
        return self._norm

    def master(self, name: str) -> Tensor:
        return self._masters.get_parameter(name).detach()

    def set_master(self, name: str, value: Tensor) -> None:
        self.master(name).copy_(value)

    def flat_masters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    @torch.no_grad()
    def copy_masters_to_model(self) -> None:
        for working, master in self._copies:
            working.copy_(master)

    def _add_to_master(self, master: Tensor, working: Tensor) -> None:
        assert working.grad is not None
        if master.grad is None:
            master.grad = torch.zeros_like(master)
        master.grad.add_(working.grad, alpha=1 / self._scale)
        working.grad = None

    def _clip_and_check(self) -> bool:
        """Clip the gradients, and return whether they are finite.

        DeepSpeed's own clipping at this stage reports no norm, and lets a NaN through.
        """
        parameters = list(self._masters.parameters())
        norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
        self._norm = norm.item()
        if self._max_norm is not None and self._norm > self._max_norm:
            nn.utils.clip_grads_with_norm_(parameters, self._max_norm, norm)
        return math.isfinite(self._norm)


def _sum_of_squares(tensors: list[Tensor]) -> Tensor:
    """In fp64, from the norms of pieces: one fp32 sum over a whole model loses several digits."""
    norms = []
    for x in tensors:
        whole = len(x) - len(x) % _NORM_PIECE
        for pieces in (x[:whole].view(-1, _NORM_PIECE), x[None, whole:]):
            norms.append(torch.linalg.vector_norm(pieces, dim=1))
    return torch.cat(norms).double().square().sum()


def _fp32_copy(model: nn.Module) -> nn.Module:
    """A copy in fp32, in which the frozen parameters are None."""
    twin = copy.deepcopy(model, {id(p): None for p in model.parameters() if not p.requires_grad})
    _cast_in_place(twin, torch.float32)
    return twin


def _cast_in_place(model: nn.Module, dtype: torch.dtype) -> dict[nn.Parameter, Tensor]:
    """Cast the parameters but no buffer, since rotary frequencies need fp32.

    Returns the earlier values of the trained parameters that changed.
    """
    changing = [p for p in model.parameters() if p.is_floating_point() and p.dtype != dtype]
    earlier = ((parameter, patches.cast(parameter, dtype)) for parameter in changing)
    return {parameter: value for parameter, value in earlier if parameter.requires_grad}


def _initialize(
    model: nn.Module, optimizer: GatedAdamW | None, settings: dict[str, Any], device: torch.device
) -> Any:
    import deepspeed

    for buffer in model.buffers():  # DeepSpeed doesn't move those of a model loaded sharded
        buffer.data = buffer.data.to(device)
    ds_engine = deepspeed.initialize(model=_Root(model), optimizer=optimizer, config=settings)[0]
    if optimizer:
        optimizer.attach(partial(patches.pieces, ds_engine, model))
    return ds_engine
