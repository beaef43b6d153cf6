#!/usr/bin/env bash
# The learner on the first GRPO_NODES nodes (1), with GRPO_RANKS ranks on each (one a GPU), and vLLM on the others.
# Or else vLLM gets the job's last GRPO_GENERATOR_GPUS GPUs and the learner the rest, so that a node may hold both.
# It saves and requeues itself at the time limit and on preemption. run.dir must be on a file system that they share.
#
#   sbatch --nodes=2 --gpus-per-node=8 launch/multi-node.sbatch dapo-8b
#   GRPO_GENERATOR_GPUS=4 sbatch --nodes=2 --gpus-per-node=8 launch/multi-node.sbatch dapo-8b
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

# Each of the two splits sets `learner_nodes` and `generator_nodes`.
split_by_nodes() {
  local count=${GRPO_NODES:-1}
  if [[ ! $count =~ ^[1-9][0-9]*$ ]]; then
    echo "Error: GRPO_NODES: is $count, which is no number of nodes. Set it to 1 or more." >&2
    exit 2
  elif [ "${#nodes[@]}" -le "$count" ]; then
    echo "Error: The learner takes $count nodes, which leaves none for vLLM." \
      "Raise --nodes, split by GPUs with GRPO_GENERATOR_GPUS, or use one-node.sbatch." >&2
    exit 2
  fi
  learner_nodes=("${nodes[@]:0:count}")
  generator_nodes=("${nodes[@]:count}")
}

split_by_gpus() {
  local counted name ranks servers
  # Only a step can count the GPUs: an exclusive job holds all of a node's, but a step gets those that were asked for.
  # shellcheck disable=SC2016
  counted=$(on_nodes "$(commas "${nodes[@]}")" bash -c 'echo "$SLURMD_NODENAME ${SLURM_GPUS_ON_NODE:-0}"')
  GRPO_SPLIT=$(
    for name in "${nodes[@]}"; do awk -v name="$name" '$1 == name' <<<"$counted"; done |
      "$python" -m grpo.commands.split "$@"
  )
  export GRPO_SPLIT
  while read -r name ranks servers; do
    echo "On $name, ranks of the learner: $ranks; vLLM servers: $servers."
    [ "$ranks" = 0 ] || learner_nodes+=("$name")
    [ "$servers" = 0 ] || generator_nodes+=("$name")
  done <<<"$GRPO_SPLIT"
}

# Takes a list of nodes and a command, and becomes an srun with one task on each. Two of them may share a node.
# Whatever the cluster's defaults, one task's end does not kill the others: rank 0 may yet have to save, and say why.
on_nodes() {
  local names
  IFS=, read -ra names <<<"$1"
  exec srun --nodes="${#names[@]}" --ntasks="${#names[@]}" --nodelist="$1" --cpus-per-task="$SLURM_CPUS_ON_NODE" \
    --overlap --kill-on-bad-exit=0 --wait=0 "${@:2}"
}

need_a_config "$@"
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
if [ -n "${GRPO_GENERATOR_GPUS:-}" ]; then split_by_gpus "$@"; else split_by_nodes; fi
set -- "$1" "generator.nodes=${#generator_nodes[@]}" generator.host=0.0.0.0 "${@:2}"
find_run "$@"
trap : TERM # the steps have the signal too; this script must outlast the save
start_ray

# This script runs on the first node, so a port that is free here is free for the ranks to meet on.
port=$("$python" -c 'import socket; print(socket.create_server(("", 0)).getsockname()[1])')
GRPO_MASTER=$(address_of "${nodes[0]}"):$port
export GRPO_MASTER GRPO_NODES=${#learner_nodes[@]}
on_nodes "$(commas "${generator_nodes[@]}")" "$launch/on-node.sh" generators "$@" &
generators=$!
on_nodes "$(commas "${learner_nodes[@]}")" "$launch/on-node.sh" learner \
  "$1" "$(slurm_time_limit)" "${on_ray[@]}" "${@:2}" &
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
