#!/usr/bin/env bash
# A run that goes on over as many allocations as it needs. OUTPUT_DIR has to be on shared storage.
#
#   sbatch launch/slurm.sbatch OUTPUT_DIR ppo model.path=... deepspeed=zero3
#
# The run saves and stops after MINUTES, and the job then puts itself back in the queue. Keep that
# below --time by enough for a save. If Slurm pre-empts the job, it requeues it by itself.
# --mem=0 asks for all of each node's memory, which --exclusive alone does not grant.
#
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
output_dir=${1/#\~/$HOME} trainer=$2
shift 2
unfinished=$output_dir/.unfinished-$SLURM_JOB_ID
rm -f "$unfinished"
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

meeting=(--master-addr "$head" --master-port "${PORT:-29500}")
if [ "$SLURM_NNODES" = 1 ]; then  # stay on loopback, as launch/torchrun.sh does
    export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
    meeting=(--rdzv-backend c10d --rdzv-conf store_type=file --local-addr 127.0.0.1)
fi

# shellcheck disable=SC2016  # each node expands its own SLURM_NODEID
srun --kill-on-bad-exit=1 bash -c 'exec torchrun --node-rank "$SLURM_NODEID" "$@"' node \
    --nnodes "$SLURM_NNODES" --nproc-per-node "${GPUS:-gpu}" "${meeting[@]}" -m rlhf.train "$trainer" \
    --unfinished-marker "$unfinished" \
    "output_dir=$output_dir" resume=auto "train.max_minutes=${MINUTES:-225}" "$@"

# A failure has ended the script above. The marker means that time ran out.
if [ -e "$unfinished" ]; then
    rm "$unfinished"
    scontrol requeue "$SLURM_JOB_ID"
fi
