#!/usr/bin/env bash
# Runs a config on every worker of the Cloud TPU slice TPU_NAME in ZONE.
# Each needs this project installed, with a checkout at CHECKOUT, and the same mounted WORKDIR.
source "$(dirname "$0")/common.sh"

# Quotes each argument for the worker's shell, except a leading ~ or ~user, which it expands.
quote_for_worker() {
  local word tilde='^(~[A-Za-z0-9._-]*(/|$))(.*)$'
  for word; do
    if [[ $word =~ $tilde ]]; then
      printf %s "${BASH_REMATCH[1]}"
      [[ -z ${BASH_REMATCH[3]} ]] || printf %q "${BASH_REMATCH[3]}"
    else
      printf %q "$word"
    fi
    printf ' '
  done
}

exec_command gcloud compute tpus tpu-vm ssh "${TPU_NAME:?must be the name of the slice}" \
  --zone="${ZONE:?must be the zone of the slice}" --worker=all \
  --command="cd $(quote_for_worker "${CHECKOUT:-ovs_jax}")&& $(quote_for_worker "${command[@]}" --detect_cluster)"
