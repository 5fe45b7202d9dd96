#!/usr/bin/env bash
# A 7B reward model on four GPUs, as Safe RLHF trains it.
# Settings given to this script apply to the run. GPUS is their number (default: 4).
set -euo pipefail
train() { deepspeed --num_gpus "${GPUS:-4}" --master_port "${PORT:-29500}" --module rlhf.train "$@"; }

train reward recipe=safe_rlhf output_dir=runs/safe_rlhf/reward resume=auto "$@"
