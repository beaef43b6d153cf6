#!/usr/bin/env bash
# Runs this machine's part of a Ray cluster for `workers.ray`, until it is signalled. It leaves no file behind.
#
#   launch/ray.sh head HOST:PORT [options of ray start]    on the learner's machine, whose address is HOST
#   launch/ray.sh join HOST:PORT [options of ray start]    on each machine that is to run your code
#
# Whoever reaches a Ray cluster can run code on it, so this one needs a token: the same on each machine, in
# RAY_AUTH_TOKEN or in ~/.ray/auth_token. `ray get-auth-token --generate` makes that file.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"
if [[ ! ${1:-} =~ ^(head|join)$ || ! ${2:-} =~ :[0-9]+$ ]]; then
  echo "Give the part and the head's address: ${0##*/} head|join HOST:PORT [options of ray start]" >&2
  exit 2
fi
export RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
if [ -z "${RAY_AUTH_TOKEN:-}" ]; then
  export RAY_AUTH_TOKEN_PATH=${RAY_AUTH_TOKEN_PATH:-$HOME/.ray/auth_token}
  if [ ! -s "$RAY_AUTH_TOKEN_PATH" ]; then
    echo "There is no token in $RAY_AUTH_TOKEN_PATH. Make one with 'ray get-auth-token --generate', and copy it to each machine." >&2
    exit 2
  fi
fi

folder=$(mktemp -d "${RAY_TMPDIR:-/tmp}/ray-XXXXXX") # not in TMPDIR, which may be too long for a socket's path
trap 'rm -rf "$folder"' EXIT
if [ "$1" = head ]; then
  host=$("$python" -c 'import socket, sys; print(socket.gethostbyname(sys.argv[1]))' "${2%:*}")
  options=(--head --node-ip-address="$host" --port="${2##*:}" --num-cpus=0)
  options+=(--include-dashboard=false --disable-usage-stats --no-monitor)
  # Even with its reports off, a head asks each cloud's metadata service where it is, unless its home has this file.
  echo '{}' >"$folder/ray_bootstrap_config.yaml"
  export PYTHONUSERBASE=${PYTHONUSERBASE:-$HOME/.local} HOME=$folder
else
  options=(--address="$2" ${SLURM_CPUS_ON_NODE:+--num-cpus="$SLURM_CPUS_ON_NODE"})
fi

trap 'kill "${ray:-}" 2>/dev/null || exit 143' TERM INT HUP
# Only calls and replies pass through the object store, which by default would take a third of the memory.
"$python" -P -m ray.scripts.scripts start --block --temp-dir="$folder" --object-store-memory=500000000 \
  --dashboard-agent-listen-port=0 "${options[@]}" "${@:3}" >/dev/null &
ray=$!
wait_for "$ray"
exit "$code"
