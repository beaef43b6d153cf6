#!/usr/bin/env bash
# Trains with a sharded learner, and exits with grpo's own exit code.
#
#   GRPO_RANKS=4 launch/torchrun.sh CONFIG [section.key=value ...]
#
# GRPO_RANKS is the number of the learner's ranks on this node: a GPU each, and generators get the GPUs that are left.
# On several nodes, run it on each, with GRPO_NODES, GRPO_NODE_RANK (from 0) and GRPO_MASTER (node 0's HOST:PORT).
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"
find_run "$@"

node_rank=${GRPO_NODE_RANK:-${SLURM_PROCID:-0}}
if [ "${GRPO_NODES:-1}" -gt 1 ]; then
  master=${GRPO_MASTER:?Set it to HOST:PORT of node 0}
  meeting=(--nnodes "$GRPO_NODES" --node-rank "$node_rank" --master-addr "${master%:*}" --master-port "${master##*:}")
else
  node_rank=0
  meeting=(--nnodes 1 --local-addr 127.0.0.1) # on a free port of loopback
  export GLOO_SOCKET_IFNAME=${GLOO_SOCKET_IFNAME:-lo}
fi

# On a signal torchrun would kill the ranks 30 s later, in the middle of a long save. So it is made deaf, and the
# ranks are signalled from here: again and again, since they may not have started yet.
signalled=
trap 'signalled=143' TERM
trap 'signalled=129' HUP
trap 'signalled=130; [ -z "${torchrun:-}" ] || pkill -INT --parent "$torchrun" || true' INT # the second aborts
(
  trap '' TERM INT HUP
  export GRPO_PARENT=$$ # if this script is killed, so is torchrun, and then the ranks
  exec "$python" -m grpo.commands.torchrun "${meeting[@]}" --nproc-per-node "${GRPO_RANKS:-1}" \
    --signals-to-handle SIGQUIT -m grpo.main --config "$@"
) &
torchrun=$!
unheard=0
while kill -0 "$torchrun" 2>/dev/null; do
  if [ -z "$signalled" ] || pkill -TERM --parent "$torchrun"; then
    unheard=0
  elif [ $((++unheard)) = 20 ]; then # it has had no rank for 10 s, as when it waits for a node that does not come
    kill -KILL "$torchrun" || true
    break
  fi
  sleep 0.5 || true
done
wait_for "$torchrun" 2>/dev/null
[ "$unheard" != 20 ] || code=$signalled
[ "$node_rank" = 0 ] || exit "$code"
exit "$(outcome "$code")"
