#!/usr/bin/env bash
# Safe RLHF: a reward model, a cost model, and PPO-Lagrangian against both.
# Settings given to this script apply to every stage. GPUS is their number (default: 8).
set -euo pipefail
train() { deepspeed --num_gpus "${GPUS:-8}" --master_port "${PORT:-29500}" --module rlhf.train "$@"; }

out=runs/safe_rlhf
train reward recipe=safe_rlhf output_dir=$out/reward resume=auto "$@"
train cost recipe=safe_rlhf output_dir=$out/cost resume=auto "$@"
train ppo_lag recipe=safe_rlhf output_dir=$out/policy resume=auto \
    reward.model=$out/reward/hf cost.model=$out/cost/hf "$@"
