#!/usr/bin/env bash
# Train on every GPU of this node:   launch/torchrun.sh ppo model.path=... deepspeed=zero3
#
#   GPUS=2                     use only this many on each node
#   NODES=2 NODE=0 HEAD=name   use several nodes: run this on each, with NODE counted from 0 and
#                              HEAD naming node 0. They need an output_dir on shared storage.
#   PORT=29500                 where the ranks of several nodes meet
set -euo pipefail
meeting=(--node-rank "${NODE:-0}" --master-addr "${HEAD:-127.0.0.1}" --master-port "${PORT:-29500}")
if [ "${NODES:-1}" = 1 ]; then
    # torchrun's own store would listen on all interfaces. This way rank 0 opens one, on loopback.
    export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
    meeting=(--rdzv-backend c10d --rdzv-conf store_type=file --local-addr 127.0.0.1)
fi
exec torchrun --nproc-per-node "${GPUS:-gpu}" --nnodes "${NODES:-1}" "${meeting[@]}" -m rlhf.train "$@"
