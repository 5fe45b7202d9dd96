"""Matrix products: with an fp32 result from 16-bit operands, and by a CPU's fastest kernel."""

import platform
import warnings
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from rlhf import cpu_kernels
from rlhf.cpu_kernels.matmul import matmul as compiled_matmul

_16_BIT = (torch.bfloat16, torch.float16)
_FEW_ROWS = 32  # such a product spends most of its time reading the weight
_THIN = 128  # see `prefers_onednn`
_TILE_ELEMENTS = 2**20  # of a weight: an fp32 copy of this many stays in the processor's cache
# oneDNN compiles a kernel for each shape, which a product with a smaller weight doesn't repay.
SMALLEST_ONEDNN_WEIGHT = 2**15
# The operators that a model's matrix products end up in, forward and backward.
_OPERATORS = (
    "mm",
    "addmm",
    "bmm",
    "baddbmm",
    "_grouped_mm",
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention_for_cpu_backward",
)

_may_use_compiled = False  # see `speed_up_cpu_products`


def matmul_fp32(left: Tensor, right: Tensor) -> Tensor:
    """`left` [M, K] times `right` [K, N], as an fp32 result that was never rounded to 16 bits.

    It has no backward pass.
    """
    if left.is_cuda and left.dtype == right.dtype != torch.float32:
        return torch.mm(left, right, out_dtype=torch.float32)
    if _may_use_compiled and prefers_compiled(left):
        return compiled_matmul(left, right)
    if left.is_cpu and right.shape[1] > len(right) and right.numel() > _TILE_ELEMENTS:
        return _by_tiles_of_columns(left.float(), right)
    return matmul(left.float(), right.float())


def fastest_matmul(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`x` [M, K] times the transpose of `weight` [N, K], plus `bias` [N], in `dtype`."""
    if _may_use_compiled and prefers_compiled(x):
        return compiled_linear(x, weight, bias, dtype)
    if dtype != torch.float32 and cpu_has_native(dtype):  # a GPU asks only for fp32
        return x @ weight.T if bias is None else torch.addmm(bias, x, weight.T)
    product = matmul_fp32(x, weight.T)
    return (product if bias is None else product.add_(bias)).to(dtype)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """`left` [M, K] times `right` [K, N], in their dtype. It has no backward pass."""
    if _may_use_compiled and prefers_compiled(left):
        return compiled_matmul(left, right, left.dtype)
    if not left.is_cpu or left.dtype != torch.float32:
        return torch.mm(left, right)
    if len(left) <= _FEW_ROWS < right.shape[1] and right.T.is_contiguous():
        return matmul(right.T, left.T).T.contiguous()  # the faster way round for few rows
    # oneDNN would first copy a left operand that is stored by columns, as in a weight's gradient.
    # And it has only a very slow kernel for a right operand with gaps, such as some of a matrix's
    # columns.
    is_dense = right.is_contiguous() or right.T.is_contiguous()
    is_thin = min(len(left), right.shape[1]) < _THIN
    if prefers_onednn(is_thin) and left.is_contiguous() and is_dense and _is_large(left, right):
        return onednn_linear(left, right.T, None)
    return torch.mm(left, right)


def compiled_linear(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`fastest_matmul` by our own kernel. A bias is added before the result is rounded."""
    if bias is None:
        return compiled_matmul(x, weight.T, dtype)
    return compiled_matmul(x, weight.T).add_(bias).to(dtype)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`x` [M, K] times the transpose of `weight` [N, K], which may be packed, plus `bias` [N]."""
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def prefers_compiled(x: Tensor) -> bool:
    """Whether our own kernel is the one to multiply `x`.

    It about matches the libraries on large products, and beats them on thin ones and on a weight's
    gradient. Intel's processors with AVX-512 keep the libraries, which are tuned for them, and
    use AMX.
    """
    return not _has_intels_avx512() and cpu_kernels.can_take(x)


def _has_intels_avx512() -> bool:
    return _is_intel() and _has_avx512()


@cache
def _is_intel() -> bool:
    return "Intel" in torch.cpu.get_capabilities()["cpu_name"]


@cache
def _has_avx512() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx512_f"))


@cache
def has_onednn() -> bool:
    """Whether torch has oneDNN's x86 kernels."""
    return torch.backends.mkldnn.is_available() and _is_x86()


@cache
def prefers_onednn(is_thin: bool) -> bool:
    """Whether oneDNN is faster than MKL, where torch sends fp32 products.

    On processors other than Intel's, MKL uses no AVX-512, and is slow at thin products: those whose
    result has few rows or columns. Timing the two would not do: they round differently, so each
    run has to choose the same.
    """
    return has_onednn() and not _is_intel() and (is_thin or _has_avx512())


@cache
def cpu_has_native(dtype: torch.dtype) -> bool:
    """Whether this CPU has instructions that multiply matrices of this dtype."""
    if dtype not in _16_BIT:
        return True
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.float16:
        return torch.ops.mkldnn._is_mkldnn_fp16_supported()
    if _is_x86():
        # oneDNN also claims bf16 on plain AVX-512, where it only emulates it.
        return torch.cpu._is_avx512_bf16_supported()
    return torch.ops.mkldnn._is_mkldnn_bf16_supported()


def speed_up_cpu_products(dtype: torch.dtype, may_use_compiled: bool = True) -> None:
    """If this CPU lacks `dtype`, compute such products in fp32 from now on, and round the result.

    torch's own fallback adds up in fp32 too, but is 7 to 59 times slower. The operands and the
    result keep their dtype, so activations take no more memory, and fp16 still overflows. The
    change lasts as long as the process.

    Args:
        may_use_compiled: Whether this module's products may use our own kernel from now on.
    """
    global _may_use_compiled
    _may_use_compiled = may_use_compiled
    if not cpu_has_native(dtype):
        _replace_cpu_kernels()


@cache
def _replace_cpu_kernels() -> torch.library.Library:
    """Replacing the kernels, not the modules, covers every model. The cache keeps them alive."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # torch warns that a kernel is replaced
        for name in _OPERATORS:
            stock = torch.library.get_kernel(f"aten::{name}", "CPU")
            library.impl(name, partial(_multiply, name, stock), "CPU", with_keyset=True)
    return library


def _multiply(name: str, stock: Any, keyset: Any, *args: Any, **kwargs: Any) -> Any:
    dtype = args[0].dtype
    if cpu_has_native(dtype) or args[1].dtype != dtype:
        return stock.call_boxed(keyset, *args, **kwargs)
    if name == "mm":
        return matmul_fp32(*args).to(dtype)

    def widen(value: Any) -> Any:
        return value.float() if isinstance(value, Tensor) and value.dtype == dtype else value

    result = stock.call_boxed(
        keyset, *map(widen, args), **{key: widen(value) for key, value in kwargs.items()}
    )
    if isinstance(result, Tensor):
        return result.to(dtype)
    if name.endswith("_backward"):
        return tuple(gradient.to(dtype) for gradient in result)
    output, logsumexp = result  # attention keeps the second in fp32 for its backward pass
    return output.to(dtype), logsumexp


def _by_tiles_of_columns(left: Tensor, right: Tensor) -> Tensor:
    """For a wide `right`, such as a head's weight, of which no whole fp32 copy is made."""
    width = max(_TILE_ELEMENTS // len(right) // 64, 1) * 64
    result = left.new_empty((len(left), right.shape[1]))
    for part, out in zip(right.split(width, 1), result.split(width, 1), strict=True):
        if prefers_onednn(len(left) < _THIN) or len(left) <= _FEW_ROWS:
            out.copy_(matmul(left, part.float()))
        else:
            torch.mm(left, part.float(), out=out)  # MKL writes into the result's columns directly
    return result


def _is_large(left: Tensor, right: Tensor) -> bool:
    return max(left.numel(), right.numel()) >= SMALLEST_ONEDNN_WEIGHT and min(right.shape) >= 8


def _is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")
