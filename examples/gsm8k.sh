#!/usr/bin/env bash
# GRPO on GSM8K.
# Settings given to this script apply to the run. GPUS is their number (default: 1).
set -euo pipefail
train() { deepspeed --num_gpus "${GPUS:-1}" --master_port "${PORT:-29500}" --module rlhf.train "$@"; }

train grpo recipe=gsm8k output_dir=runs/gsm8k resume=auto "$@"
