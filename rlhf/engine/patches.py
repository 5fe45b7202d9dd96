"""Everything that reaches into DeepSpeed's internals, each with its reason.

Functions import DeepSpeed when they need it, since a job that only reads whole models never does.
This module has to be imported before that, for the choice of accelerator.
"""

import importlib
import logging
import math
import os
import pickle
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rlhf.engine.memory import full_shape
from rlhf.errors import RLHFError, is_out_of_memory

if not torch.cuda.is_available():
    # Left to itself DeepSpeed prints a warning, and on a Mac it picks MPS, which can't run ZeRO.
    os.environ.setdefault("DS_ACCELERATOR", "cpu")


def start(verbose: bool) -> None:
    """Let DeepSpeed adopt torch's process group."""
    import deepspeed
    from deepspeed.accelerator import get_accelerator
    from deepspeed.runtime import bf16_optimizer, compiler
    from deepspeed.runtime.utils import see_memory_usage
    from deepspeed.utils import nvtx

    # ZeRO imports its Muon, whose decorators would spend a second on importing Inductor.
    compiler.compile = lambda: _compile_at_first_call
    logger = logging.getLogger("DeepSpeed")
    logger.setLevel(logging.INFO if verbose else logging.ERROR)
    for handler in logger.handlers:
        handler.setLevel(logger.level)
    # This one prints its memory use, whatever the log level.
    bf16_optimizer.see_memory_usage = see_memory_usage if verbose else lambda *_, **__: None
    # torch would repeat this for each of ZeRO-3's collectives, and only DeepSpeed can act on it.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    # Its barriers name no device, so torch takes the current one, which is this rank's.
    warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")
    if get_accelerator().device_name() == "cpu":
        # Start-up would compile a shared-memory op: minutes, and a crash without a compiler.
        # As an attribute, `deepspeed.comm.torch` is torch itself, and not this module.
        backend: Any = importlib.import_module("deepspeed.comm.torch")
        backend.build_shm_op = lambda: None
        # ZeRO-3 marks thousands of calls a step for a profiler that only GPUs have.
        nvtx.enable_nvtx = False
        # DeepSpeed refuses fp16 where the CPU lacks it. torch emulates it, with real overflows.
        get_accelerator().is_fp16_supported = lambda: True
        # ZeRO-3 asks for this at each bucket of gradients, and the answer comes from `numactl`.
        numa_nodes = get_accelerator().device_count()
        get_accelerator().device_count = lambda: numa_nodes
    deepspeed.init_distributed(torch.distributed.get_backend(), verbose=verbose)
    if torch.cuda.is_available() and torch.distributed.get_backend() == "gloo":
        _keep_reduce_scatter_results()


def _compile_at_first_call(function: Callable[..., Any]) -> Callable[..., Any]:
    compiled = cache(lambda: torch.compile(function))
    return wraps(function)(lambda *args, **kwargs: compiled()(*args, **kwargs))


@cache
def _keep_reduce_scatter_results() -> None:
    """For ranks that share a GPU, where DeepSpeed copies each collective through CPU memory.

    It copies the input back after the output. ZeRO-3's output is a view of its input, so the
    unreduced gradient would silently overwrite the result.
    """
    import deepspeed

    backend = deepspeed.comm.comm.cdb
    staged = backend.reduce_scatter_tensor

    def reduce_scatter_tensor(output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> Any:
        return staged(output_tensor, input_tensor.clone(), **options)

    backend.reduce_scatter_tensor = reduce_scatter_tensor


def is_sharded(parameter: Tensor) -> bool:
    return hasattr(parameter, "ds_tensor")


def count_elements(model: nn.Module, trained_only: bool = False) -> int:
    counted = (p for p in model.parameters() if p.requires_grad or not trained_only)
    return sum(math.prod(full_shape(parameter)) for parameter in counted)


def cast(parameter: nn.Parameter, dtype: torch.dtype) -> Tensor:
    """Change a parameter's dtype, and return what this rank held of it before.

    DeepSpeed leaves a sharded parameter in the dtype that it was loaded in.
    """
    holder = getattr(parameter, "ds_tensor", parameter)
    before = holder.data
    holder.data = before.to(dtype)
    parameter.data = parameter.data.to(dtype)
    return before


def whole_in_fp32(parameter: nn.Parameter) -> Tensor:
    """A copy of a parameter that may be sharded. Collective."""
    with made_whole(parameter):
        return parameter.detach().to(torch.float32, copy=True)


def made_whole(parameter: Tensor, modifier_rank: int | None = None) -> AbstractContextManager[Any]:
    """Gather a parameter if it is sharded. Changes last only if `modifier_rank` makes them."""
    if not is_sharded(parameter):
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters([parameter], modifier_rank)


def gather_during(module: nn.Module, parameters: list[nn.Parameter]) -> None:
    """Have ZeRO-3 keep other modules' parameters whole while `module` runs, also backward."""
    for parameter in filter(is_sharded, parameters):
        import deepspeed

        deepspeed.zero.register_external_parameter(module, parameter)


def gather_by_block(ds_engine: Any, blocks: list[nn.Module]) -> None:
    """Have ZeRO-3 gather each block as a whole, so that its parts may run any number of times.

    DeepSpeed calls such a module a leaf. If it knew of them as it started, it would reduce a leaf's
    gradients in a hook on its inputs, which fires too early where no input needs a gradient.
    """
    from deepspeed.utils import set_z3_leaf_module

    with without_hooks(ds_engine):
        for block in blocks:
            set_z3_leaf_module(block, True)


def all_to_all(group: Any, x: Tensor) -> Tensor:
    """The exchange of DeepSpeed's Ulysses, over the first dimension, without its wrapper.

    That wrapper knows nothing of packed rows, and replaces attention for the whole process.
    """
    from deepspeed.sequence import layer

    layer.register_all_to_all_group(group)
    return layer._dim_zero_all_to_all(group, x)


def set_loss_scale(ds_engine: Any, scale: float) -> None:
    """Have ZeRO scale and unscale by our factor.

    Its own scaler decides inside `step`, too late for two models to skip together, and it raises
    a bare Exception at its smallest scale.
    """
    ds_engine.optimizer.override_loss_scale(scale)


def set_master(parameter: nn.Parameter, whole: Tensor) -> None:
    """At stage 3, DeepSpeed's setter fails unless the ranks divide the tensor evenly."""
    import deepspeed

    if not is_sharded(parameter):
        deepspeed.utils.safe_set_full_fp32_param(parameter, whole)
        return
    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    padded = nn.functional.pad(whole.flatten(), (0, -whole.numel() % size))
    deepspeed.utils.safe_set_local_fp32_param(parameter, padded.chunk(size)[rank])


def copy_masters_to_model(ds_engine: Any) -> None:
    """At stages 1 and 2: what DeepSpeed's step does last."""
    ds_engine.optimizer.update_lp_params()


def skip_needless_reduction(ds_engine: Any) -> None:
    """At stage 0, a single rank would still copy all its gradients into a bucket and back."""
    ds_engine.enable_backward_allreduce = torch.distributed.get_world_size() > 1


def flat_masters(ds_engine: Any) -> list[Tensor]:
    """Stage 3 takes them out of the optimizer's groups between steps."""
    if ds_engine.zero_optimization_stage() == 3:
        return ds_engine.optimizer.fp32_partitioned_groups_flat
    return [flat for group in ds_engine.basic_optimizer.param_groups for flat in group["params"]]


class Piece(NamedTuple):
    """The elements of one parameter that lie in a flat shard of master weights."""

    name: str
    start: int  # in the shard
    size: int
    first: int = 0  # in the flattened parameter

    def of(self, flat: Tensor) -> Tensor:
        """A view of it in a tensor that is laid out as the shard is."""
        return flat.detach().view(-1)[self.start : self.start + self.size]


def pieces(ds_engine: Any, model: nn.Module) -> dict[Tensor, list[Piece]]:
    """What each of this rank's `flat_masters` holds, padding aside."""
    optimizer, stage = ds_engine.optimizer, ds_engine.zero_optimization_stage()
    trained: dict[Any, str] = {p: name for name, p in model.named_parameters() if p.requires_grad}
    if stage == 0:
        return {p: [Piece(name, 0, p.numel())] for p, name in trained.items()}
    flats = flat_masters(ds_engine)
    found: dict[Tensor, list[Piece]] = {flat: [] for flat in flats}
    if stage == 3:
        for parameter, name in trained.items():
            index, start, size = optimizer.grad_position[optimizer.get_param_id(parameter)]
            first = size * torch.distributed.get_rank()
            if (size := min(size, parameter.ds_numel - first)) > 0:
                found[flats[index]].append(Piece(name, start, size, first))
        return found
    for flat, group in zip(flats, optimizer.bit16_groups, strict=True):
        for parameter in (x for x in group if x._hp_mapping):
            own, whole = (
                parameter._hp_mapping.hp_fragment_address,
                parameter._hp_mapping.lp_fragment_address,
            )
            found[flat].append(Piece(trained[parameter], own.start, own.numel, whole.start))
    return found


def take_over_gradients(ds_engine: Any) -> list[tuple[list[nn.Parameter], Tensor]]:
    """Stop stage 2 from reducing gradients. Returns each group's parameters and flat weights.

    It would reduce them after every backward pass. Its `coalesce_grad_reduction` puts that off,
    but adds the micro-batches up in 16 bits meanwhile.
    """
    optimizer = ds_engine.optimizer
    while optimizer._grad_acc_hooks:
        optimizer._grad_acc_hooks.pop().remove()
    return list(zip(optimizer.bit16_groups, optimizer.bit16_groups_flat, strict=True))


def discard_gradients(ds_engine: Any) -> None:
    """At stage 1, forget backward passes, even an interrupted one, without any collective."""
    optimizer = ds_engine.optimizer
    optimizer.zero_grad()
    state = optimizer._backward_hook_state
    state.backward_active_depth = 0
    state.reset_for_new_step()


@contextmanager
def deferred_write_errors(ds_engine: Any) -> Iterator[list[Exception]]:
    """A rank that raised inside `save_checkpoint` would leave the others at its barriers."""
    writer, errors = ds_engine.checkpoint_engine, list[Exception]()

    def deferring(write: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        try:
            write(*args, **kwargs)
        except (OSError, RuntimeError) as error:  # torch.save reports a full disk as the second
            errors.append(error)

    writer.save = partial(deferring, writer.save)
    # It would also copy its conversion scripts there, which `rlhf export` replaces.
    ds_engine._copy_recovery_script = lambda _: None
    try:
        yield errors
    finally:
        del writer.save


def read_file(file: Path, mmap: bool) -> Any:
    """The content of one of a checkpoint's pickles, which may hold only tensors and plain data."""
    from deepspeed.runtime.fp16.loss_scaler import LossScaler
    from deepspeed.runtime.zero.config import ZeroStageEnum
    from deepspeed.utils.tensor_fragment import fragment_address

    try:
        with torch.serialization.safe_globals([LossScaler, ZeroStageEnum, fragment_address]):
            return torch.load(file, map_location="cpu", mmap=mmap, weights_only=True)
    except (pickle.UnpicklingError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        raise RLHFError(
            f"{file} is not as a run writes it, with only tensors and plain data. It is not "
            "loaded, since that could run code."
        ) from None


def load_checkpoint(ds_engine: Any, folder: Path, tag: str) -> bool:
    """Returns whether there was one. DeepSpeed's own reader would run any code in the files."""
    ds_engine.checkpoint_engine.load = lambda path, **_: read_file(path, mmap=False)
    return ds_engine.load_checkpoint(str(folder), tag, load_module_strict=False)[0] is not None


def gather_into(copies: dict[nn.Parameter, Tensor], parameters: list[Any]) -> None:
    """Before `gathered`: have the parameters use the memory in `copies`, which is emptied.

    DeepSpeed gathers into new memory each time. Going one tensor at a time avoids holding two
    whole models. `gathered` finds nothing left to gather, and lets go of that memory at its end.
    """
    for parameter in parameters:
        parameter.all_gather()
        whole = parameter.data
        parameter.data = (
            copies.pop(parameter).copy_(whole) if parameter in copies else whole.clone()
        )


@contextmanager
def gathered(ds_engine: Any) -> Iterator[None]:
    """Whole weights and no ZeRO-3 hooks, so that ranks may run different numbers of passes."""
    import deepspeed

    with deepspeed.zero.GatheredParameters(ds_engine.parameters()), without_hooks(ds_engine):
        yield


@contextmanager
def without_hooks(ds_engine: Any) -> Iterator[None]:
    """DeepSpeed takes ZeRO-3's hooks off only with all weights whole, and not across an error."""
    hooks = _hook_owner(ds_engine)
    for handles in (hooks.forward_hooks, hooks.backward_hooks):
        while handles:
            handles.pop().remove()
    with _keeping_the_trace(ds_engine):
        try:
            yield
        finally:
            hooks._register_deepspeed_module(hooks.module)


def run_pass(ds_engine: Any, forward: Callable[[], Tensor]) -> Tensor:
    """At stage 3, a pass without gradients may prefetch for a backward pass that never comes.

    DeepSpeed waits for those weights only at the next pass. Gathering the model before that would
    skip them, though they may not have arrived.
    """
    result = ds_engine(forward)
    if ds_engine.zero_optimization_stage() == 3 and not torch.is_grad_enabled():
        _coordinator(ds_engine)._clean_inflight_param_registry()
    return result


@contextmanager
def _keeping_the_trace(ds_engine: Any) -> Iterator[None]:
    """ZeRO-3 prefetches by the order of modules that it has recorded in an earlier pass.

    As it puts its hooks back, it numbers the modules anew, and so drops that record. The first
    training pass after every rollout would then wait for each weight in turn.
    """
    coordinator = _coordinator(ds_engine)
    numbers = {x: x.ds_id for x in ds_engine.module.modules() if hasattr(x, "ds_id")}
    coordinator._invalidate_trace = lambda: None
    try:
        yield
    finally:
        del coordinator._invalidate_trace
        for module, number in numbers.items():
            module.ds_id = number


def _coordinator(ds_engine: Any) -> Any:
    return _hook_owner(ds_engine).get_param_coordinator()


def _hook_owner(ds_engine: Any) -> Any:
    """A frozen model's engine has the object that a trained one keeps in its optimizer."""
    return getattr(ds_engine.optimizer, "parameter_offload", ds_engine.optimizer)
