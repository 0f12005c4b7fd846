#!/usr/bin/env bash
# Submits a config to Slurm, with one process on each of NODES whole nodes.
# sbatch reads its other options from variables, such as SBATCH_PARTITION and SBATCH_GPUS_PER_NODE.
# Two minutes before the time limit the processes get SIGTERM, and save a checkpoint.
source "$(dirname "$0")/common.sh"
$dry_run || mkdir -p "$workdir"
exec_command sbatch --job-name=ovs --nodes="${NODES:-1}" --ntasks-per-node=1 --exclusive --mem=0 \
  --signal=TERM@120 --requeue --open-mode=append --output="${workdir//%/%%}/log.txt" \
  "$(dirname "$0")/slurm_job.sh" "${command[@]}"
