#!/usr/bin/env bash
# The learner on the first GRPO_NODES nodes (1), with GRPO_RANKS ranks on each (one a GPU), and vLLM on the others.
# It saves and requeues itself at the time limit and on preemption. run.dir must be on a file system that they share.
#
#   sbatch --nodes=2 --gpus-per-node=8 launch/multi-node.sbatch dapo-8b
#
# It takes all of a node's cores and memory. For a part, add --exclusive=user --cpus-per-task=N --mem=SIZE.
# To run your code on CPU nodes, on Ray, add those before the script: `: --nodes=4 --exclusive --no-kill`.
# Submit it from the checkout, or set GRPO_LAUNCH to this folder: Slurm runs a copy of the script.
#SBATCH --job-name=grpo
#SBATCH --nodes=2
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
launch=${GRPO_LAUNCH:-launch}
# shellcheck source=launch/common.sh
source "$launch/common.sh"

export GRPO_NODES=${GRPO_NODES:-1}
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
if [ "${#nodes[@]}" -le "$GRPO_NODES" ]; then
  echo "The learner takes $GRPO_NODES nodes, which leaves none for vLLM. Raise --nodes, or use one-node.sbatch." >&2
  exit 2
fi
[ $# = 0 ] || set -- "$1" "generator.nodes=$((${#nodes[@]} - GRPO_NODES))" generator.host=0.0.0.0 "${@:2}"
find_run "$@"
trap : TERM # the steps have the signal too; this script must outlast the save
start_ray

# Takes a number of nodes, their list and a command, and becomes an srun with one task on each.
on_nodes() {
  local count=$1 list=$2
  exec srun --nodes="$count" --ntasks="$count" --nodelist="$list" --cpus-per-task="$SLURM_CPUS_ON_NODE" "${@:3}"
}
list() { local IFS=,; echo "$*"; }

# This script runs on the first node, so a port that is free here is free for the ranks to meet on.
GRPO_MASTER=${nodes[0]}:$("$python" -c 'import socket; print(socket.create_server(("", 0)).getsockname()[1])')
export GRPO_MASTER
on_nodes $((${#nodes[@]} - GRPO_NODES)) "$(list "${nodes[@]:GRPO_NODES}")" "$python" -m grpo.main generator --config "$@" &
generators=$!
# The step counts the GPUs: an exclusive job holds all of a node's, but a step gets only those that were asked for.
# shellcheck disable=SC2016
on_nodes "$GRPO_NODES" "$(list "${nodes[@]:0:GRPO_NODES}")" \
  bash -c 'GRPO_RANKS=${GRPO_RANKS:-${SLURM_GPUS_ON_NODE:-1}} exec "$@"' - \
  "$launch/torchrun.sh" "$1" "$(slurm_time_limit)" "${on_ray[@]}" "${@:2}" &
learner=$!

while kill -0 "$learner" 2>/dev/null && kill -0 "$generators" 2>/dev/null; do sleep 1 || true; done
if ! kill -0 "$generators" 2>/dev/null; then
  wait_for "$generators"
  if [ "$code" = 1 ] || [ "$code" = 2 ]; then
    echo "The generators failed (see above), so the learner saves and stops." >&2
    scancel --signal=TERM "$SLURM_JOB_ID"
    wait_for "$learner"
    exit 1
  fi
fi
wait_for "$learner"
result=$(outcome "$code")
# They would wait for a learner to come back, but the next one gets new nodes.
if kill -0 "$generators" 2>/dev/null; then
  scancel --signal=TERM "$SLURM_JOB_ID" || true # it refuses once the job is ending, and then Slurm has signalled them
  wait_for "$generators"
fi
requeue_or_exit "$result"
