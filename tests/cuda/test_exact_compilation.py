"""The Triton kernels of `numerics.exact` compile for Ampere and Hopper, as they are launched."""

import pytest
import torch

from rlhf.kernels.backend import AttentionSpec, BlockTables, RowLengths
from rlhf.kernels.recurrent.linear_attention import LinearAttention
from rlhf.kernels.recurrent.segments import Segments
from tests.support.cuda import on_virtual_gpus

triton_kernels = pytest.importorskip("tests.support.cuda.triton_kernels")

pytestmark = pytest.mark.slow

GPU = torch.device("cuda", 0)
FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
SHARED_MEMORY = 99 * 1024  # what sm_86 and sm_89 give a program; sm_80 and sm_90 give more


def launch_all(rows, is_aligned, is_paged):
    from rlhf.kernels.cuda import attention, recurrence
    from rlhf.kernels.exact import cuda_matmul, cuda_sums

    def zeros(dtype, *shape):
        flat = torch.zeros(torch.Size(shape).numel() + 1, dtype=dtype, device=GPU)
        return (flat[:-1] if is_aligned else flat[1:]).view(shape)

    cuda_matmul.matmul(zeros(BF16, rows, 64), zeros(BF16, 1001, 64), zeros(BF16, 1001), FP32)
    cuda_matmul.matmul(zeros(FP32, rows, 64), zeros(FP32, 64, 64), None, FP32)
    experts, ends = zeros(FP16, 6, 64, 128).mT, zeros(torch.int32, 6)
    cuda_matmul.grouped_matmul(zeros(FP16, rows, 64), experts, ends)
    cuda_sums.row_sum(zeros(FP16, rows, 4))
    cuda_sums.rms_norm(zeros(BF16, rows, 128), zeros(BF16, 128), 1e-5)
    cuda_sums.layer_norm(zeros(FP32, rows, 576), zeros(BF16, 576), zeros(BF16, 576), 1e-5)
    cuda_sums.softmax(zeros(FP32, rows, 4099))

    gates = zeros(FP32, rows, 4), zeros(BF16, rows, 4)
    vectors = zeros(BF16, rows, 2, 128), zeros(BF16, rows, 2, 128), zeros(BF16, rows, 4, 128)
    for spec, own in [(LinearAttention(0.1, True), gates), (LinearAttention(), gates[:1])]:
        if is_paged:
            states, slots = zeros(FP32, 2, 4, 128, 128).clone(), zeros(torch.long, rows)
            recurrence.step(spec, (*vectors, *own), states, slots)
        else:
            recurrence.scan(spec, (*vectors, *own), Segments([rows], GPU), None)

    if is_paged:
        tables = BlockTables(zeros(torch.long, rows, 1), zeros(torch.long, rows), 16)
        layout = attention.Rows.paged(tables)
    else:
        layout = attention.Rows.packed(RowLengths(torch.tensor([rows]), GPU))
    # The largest heads of each tile shape, and a size that is no power of two.
    for key_dtype, value_dtype, size, params in [
        (BF16, BF16, 128, AttentionSpec(0.1)),
        (FP16, FP16, 256, AttentionSpec(0.1, rows, 50.0, zeros(FP16, 6))),
        (FP32, BF16, 80, AttentionSpec(0.1)),
        (FP32, FP32, 256, AttentionSpec(0.1)),
    ]:
        q, k = zeros(key_dtype, rows, 6, size), zeros(key_dtype, rows, 2, size)
        own = layout._replace(is_causal=size != 80)
        attention.attend(q, k, zeros(value_dtype, rows, 2, size), own, params)


def _compile(capability, cache):
    compiled = triton_kernels.compile_instead_of_running(capability, cache)
    launch_all(rows=133, is_aligned=True, is_paged=False)
    first = compiled.copy()
    for kernel in first:
        assert kernel.asm["cubin"] and f".target sm_{capability}" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= SHARED_MEMORY, kernel.name
        assert "tt.atomic" not in kernel.asm["ttir"]
        assert "tf32" not in kernel.asm["ptx"] or "tf32x3" in kernel.asm["ttir"]
    assert "mma" in first[0].asm["ptx"]  # tensor cores

    for batch in [(1, True, True), (32, False, True), (16, False, False)]:
        compiled.clear()
        launch_all(*batch)
        assert all(a is b for a, b in zip(compiled, first, strict=True))


@pytest.mark.parametrize("capability", [80, 90])
def test_each_kernel_compiles_once_for_all_batches(capability, tmp_path):
    on_virtual_gpus(1, _compile, capability, tmp_path)
