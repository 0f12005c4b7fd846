#!/usr/bin/env bash
# Runs a config on this machine, and appends its output to WORKDIR/log.txt.
# One process uses all the devices. PROCESSES=N starts N, with one GPU each, coordinated on PORT.
source "$(dirname "$0")/common.sh"
process_count=${PROCESSES:-1}
if ! $dry_run; then
  mkdir -p "$workdir"
  exec > >(trap '' INT TERM && exec tee -a "$workdir/log.txt") 2>&1
fi
if ((process_count == 1)); then
  exec_command "${command[@]}"
  exit
fi

pids=()
trap 'kill -TERM "${pids[@]}" 2>/dev/null || true' INT TERM
for ((i = 0; i < process_count; i++)); do
  exec_command env JAX_LOCAL_DEVICE_IDS=$i "${command[@]}" \
    --coordinator="127.0.0.1:${PORT:-29517}" --processes="$process_count" --process_id=$i &
  pids+=($!)
done
status=0
for pid in "${pids[@]}"; do
  while kill -0 "$pid" 2>/dev/null; do wait "$pid" || true; done  # A signal interrupts `wait`.
  wait "$pid" || status=$?
done
exit $status
