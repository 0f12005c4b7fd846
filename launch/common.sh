# Shared by the launchers: parses the arguments, and defines `command` and `exec_command`.
set -euo pipefail
dry_run=false
if [[ ${1:-} == --dry-run ]]; then
  dry_run=true
  shift
fi
if (($# < 2)); then
  echo "usage: $0 [--dry-run] CONFIG WORKDIR [--config.key=value]..." >&2
  exit 2
fi
# Checked here, since the launchers create WORKDIR and a queued job would fail much later.
url='^(-[^=]*=)?[A-Za-z][A-Za-z0-9+.-]+://'
for value in "$@" "${PYTHON:-}" "${CHECKOUT:-}" "${OVS_CACHE:-}"; do
  if [[ $value =~ $url ]]; then
    echo "error: $value is a URL, but only local paths are supported. Download the files, or" \
      "mount the bucket (for example with gcsfuse) and pass a path in it." >&2
    exit 1
  fi
done
workdir=$2
command=("${PYTHON:-python3}" -u -m ovs_jax.main --config "$1" --workdir "$2" "${@:3}")

# Replaces the shell by the given command or, with --dry-run, prints it.
exec_command() {
  $dry_run || exec "$@"
  echo "$(printf '%q ' "$@")"
}
