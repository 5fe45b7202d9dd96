#!/usr/bin/env bash
# Train on every GPU of this node:   launch/deepspeed.sh ppo model.path=... deepspeed=zero3
#
#   GPUS=2            use only this many on each node
#   HOSTFILE=hosts    use several nodes, given as lines of "NAME slots=8". They need ssh without a
#                     password, the same paths, and an output_dir on shared storage.
#   PORT=29500        where the ranks meet
set -euo pipefail
exec deepspeed ${GPUS:+--num_gpus "$GPUS"} ${HOSTFILE:+--hostfile "$HOSTFILE"} \
    --master_port "${PORT:-29500}" --module rlhf.train "$@"
