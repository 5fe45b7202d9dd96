"""Have a model's convolutions, Gated DeltaNet and Mamba-2 layers call the pass's layout.

Each family's mixer calls the same few functions of its file, and passes its keyword arguments down
to them. Here they get replacements, for one instance. A pass without a layout gets the stock ones.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from rlhf.kernels.recurrent.convolution import Convolution
from rlhf.kernels.recurrent.linear_attention import LinearAttention
from rlhf.models.install.changes import Changes, globals_used, with_globals
from rlhf.models.packing import AttentionLayout, refuse_tensors
from rlhf.precision.dtypes import at_least_fp32

# The `layer_types` that a model with mixers may have, beside attention.
LAYER_TYPES = frozenset({"linear_attention", "conv", "hybrid", "mlp", "moe"})
_ACTIVATIONS = {None: None, "silu": "silu", "swish": "silu"}


def mixers(body: nn.Module) -> list[nn.Module]:
    """The modules that have a short convolution, and maybe a recurrence after it."""
    return [x for x in body.modules() if "causal_conv1d_forward" in globals_used(type(x).forward)]


def operations_of(body: nn.Module) -> frozenset[str]:
    """Those that the mixers need, by their names in `kernels/check.py`."""
    used = {name for mixer in mixers(body) for name in globals_used(type(mixer).forward)}
    return frozenset(x for name in used for x in _OPERATIONS.get(name, ()))


def unknown_mixer(body: nn.Module) -> str | None:
    """The class of one that has a decay, but none of the recurrences here, as Mamba-1's does."""
    for mixer in mixers(body):
        has_decay = any(name.endswith("A_log") for name, _ in mixer.named_parameters())
        if has_decay and "step" not in operations_of(mixer):
            return type(mixer).__name__
    return None


def replace_mixers(body: nn.Module, changes: Changes) -> None:
    for mixer in mixers(body):
        stock = globals_used(type(mixer).forward)
        ours = {
            name: partial(_if_packed, partial(function, mixer), stock[name])
            for name, function in _FUNCTIONS.items()
            if name in stock
        }
        if "forward" not in vars(mixer) and (forward := with_globals(type(mixer).forward, ours)):
            changes.set(mixer, "forward", MethodType(forward, mixer))


@contextmanager
def watching_for_leaks(body: nn.Module, last_tokens: Tensor) -> Iterator[list[str]]:
    """Yields a list for the mixers through which one row reaches another, in a packed pass.

    Each runs again with other inputs at the `last_tokens` of the rows. No other token's result may
    change by a bit, so this shows a leak that is far smaller than rounding.
    """
    leaks: list[str] = []

    def run_again(mixer: nn.Module, args: Any, kwargs: dict[str, Any], out: Tensor) -> None:
        hidden = args[0] if args else kwargs["hidden_states"]
        others = {name: x for name, x in kwargs.items() if name != "hidden_states"}
        again = mixer.forward(hidden.index_fill(1, last_tokens, 1), *args[1:], **others)
        if not torch.equal(*(x.index_fill(1, last_tokens, 0) for x in (out, again))):
            leaks.append(type(mixer).__name__)

    with ExitStack() as hooks:
        for mixer in mixers(body):
            # First, while ZeRO-3 still has its weights gathered.
            hook = mixer.register_forward_hook(run_again, with_kwargs=True, prepend=True)
            hooks.enter_context(hook)
        yield leaks


def _if_packed(ours: Callable[..., Any], stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    layout = kwargs.pop("rlhf_layout", None)
    return stock(*args, **kwargs) if layout is None else ours(layout, *args, **kwargs)


# These take the mixer and the layout, and then the stock function's arguments, with one row.


def _convolve(
    _: nn.Module,
    layout: AttentionLayout,
    conv1d: nn.Conv1d,
    x: Tensor,
    cache: None,
    layer_idx: int,
    activation: str | None = None,
    **others: Any,
) -> Tensor:
    """`x` is [1, channels, tokens]."""
    refuse_tensors("convolution", others)
    if activation not in _ACTIVATIONS or conv1d.kernel_size[0] < 2:
        raise NotImplementedError(f"its convolution has {conv1d.kernel_size=} and {activation=}")
    spec = Convolution(conv1d.weight, conv1d.bias, _ACTIVATIONS[activation])
    return layout.recur(conv1d, spec, x.squeeze(0).T).T[None]


def _delta_rule(
    mixer: nn.Module,
    layout: AttentionLayout,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **others: Any,
) -> tuple[Tensor, None]:
    refuse_tensors("delta rule", others)
    spec = LinearAttention(q.shape[-1] ** -0.5, use_qk_l2norm_in_kernel)
    return layout.recur(mixer, spec, *(x.squeeze(0) for x in (q, k, v, g, beta)))[None], None


def _mamba2(
    _: nn.Module,
    layout: AttentionLayout,
    mixer: Any,
    x: Tensor,
    keys: Tensor,
    queries: Tensor,
    dt: Tensor,
    cache: None,
    **others: Any,
) -> Tensor:
    """Mamba-2 is linear attention, in which B and C are the keys and the queries."""
    refuse_tensors("scan", others)
    wide = at_least_fp32(x.dtype)
    x = x.squeeze(0).unflatten(1, (mixer.num_heads, -1)).to(wide)
    q, k = (y.squeeze(0).unflatten(1, (mixer.n_groups, -1)) for y in (queries, keys))
    dt = softplus(dt.squeeze(0).to(wide) + mixer.dt_bias).clamp(*mixer.time_step_limit)
    g = -mixer.A_log.to(wide).exp() * dt
    out = layout.recur(mixer, LinearAttention(), q, k, x * dt[..., None], g)
    # A copy, since ZeRO-3 frees the parameter.
    return (out + x * mixer.D.to(wide, copy=True)[:, None]).flatten(1)[None]


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_forward": _convolve,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "mamba2_scan_forward": _mamba2,
    # Without a result of this, the mixer takes the two steps.
    "mamba2_split_conv1d_scan_combined": lambda *_, **__: None,
}
_OPERATIONS = {
    "causal_conv1d_forward": ("convolution",),
    "torch_chunk_gated_delta_rule": ("delta_rule", "step"),
    "mamba2_scan_forward": ("linear_attention", "step"),
}
