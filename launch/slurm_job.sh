#!/usr/bin/env bash
# The batch script that slurm.sh submits. It runs its arguments once on each node.
set -euo pipefail
first_host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
exec srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" \
  bash -c 'exec "$@" --processes="$SLURM_NTASKS" --process_id="$SLURM_PROCID"' task \
  "$@" --coordinator="$first_host:$((20000 + SLURM_JOB_ID % 10000))"
