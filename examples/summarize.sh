#!/usr/bin/env bash
# Summaries with GPT-J in fp16: a reward model, and then PPO.
# Settings given to this script apply to both stages. GPUS is their number (default: 2).
set -euo pipefail
train() { deepspeed --num_gpus "${GPUS:-2}" --master_port "${PORT:-29500}" --module rlhf.train "$@"; }

train reward recipe=summarize output_dir=runs/summarize/reward resume=auto "$@"
train ppo recipe=summarize output_dir=runs/summarize/policy resume=auto "$@"
