#!/usr/bin/env bash
# Runs a job with a freestep watch on each node. The first node's is the one that the others relay to.
#   sbatch --nodes 2 --gpus-per-node 8 configs/slurm-watch.sbatch train.py --deepspeed ds_config.json
#SBATCH --ntasks-per-node=1
set -euo pipefail
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
FREESTEP_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(16))')
export FREESTEP_TOKEN first

srun bash -c '
  if ((SLURM_NODEID == 0)); then
    freestep watch --listen 0.0.0.0:9437 --on-deadlock "cat > deadlock-$SLURM_JOB_ID.txt" &
  else
    freestep watch --relay-to "$first:9437" &
  fi
  # The other nodes still need a moment to hear how this one ended.
  trap "sleep 3; kill $!" EXIT
  torchrun --nnodes "$SLURM_NNODES" --node-rank "$SLURM_NODEID" --nproc-per-node gpu --master-addr "$first" "$@"
' bash "$@"
