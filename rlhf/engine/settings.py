"""Our settings, as the dictionary that DeepSpeed reads."""

from typing import Any

import torch

from rlhf.config.sections import DeepSpeedConfig


def deepspeed_settings(
    zero: DeepSpeedConfig, dtype: torch.dtype, max_grad_norm: float | None = None, elements: int = 0
) -> dict[str, Any]:
    """`elements` is the model's size. DeepSpeed copies its buckets, so they stay well below it."""
    bucket = min(zero.bucket_size, elements // 8 or zero.bucket_size)
    pinned = {"device": "cpu", "pin_memory": torch.cuda.is_available()}
    sharding: dict[str, Any] = {"stage": zero.stage, "reduce_bucket_size": bucket}
    # Reduce each full bucket on a second stream while the backward pass goes on. Below stage 2,
    # gradients are reduced only in the step.
    sharding["overlap_comm"] = zero.stage >= 2
    if zero.offload_optimizer:
        sharding["offload_optimizer"] = pinned
    if zero.offload_parameters:
        sharding["offload_param"] = pinned
    if zero.stage == 3:
        sharding |= {
            "stage3_param_persistence_threshold": zero.persistence_threshold,
            "stage3_prefetch_bucket_size": zero.prefetch_size,
            "stage3_max_live_parameters": zero.max_live_parameters,
            "stage3_max_reuse_distance": zero.max_reuse_distance,
            # By default some mixtures of experts are leaves: see `patches.gather_by_block`.
            "leaf_module": {"classes": []},
        }
    return {
        "zero_optimization": sharding,
        # A step has as many micro-batches as its tokens need, so we weight the losses ourselves.
        "managed_gradient_accumulation": False,
        "gradient_accumulation_steps": 1,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": max_grad_norm or 0.0,
        # torch's own AdamW: DeepSpeed would spend minutes compiling its own.
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        # By default both would be 16-bit. DeepSpeed could keep weights in fp32 only at stage 3, so
        # fp32_weights.py does that.
        "data_types": {"grad_accum_dtype": "fp32", "keep_in_fp32_modules": []},
        "communication_data_type": "fp32",
        "bf16": {"enabled": dtype == torch.bfloat16, "check_grad_overflow": True},
        "fp16": {"enabled": dtype == torch.float16, "loss_scale": 1.0},
    }
