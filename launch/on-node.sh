#!/usr/bin/env bash
# Is a task of multi-node.sbatch: it runs this node's part of the learner, or of the generators.
#
#   on-node.sh learner|generators CONFIG [section.key=value ...]
#
# If the job is split by GPUs, GRPO_SPLIT has a line for each node: its name, its ranks and its servers.
set -euo pipefail
launch=$(dirname "$0")
# shellcheck source=launch/common.sh
source "$launch/common.sh"
side=$1
shift

# The step counts the GPUs: an exclusive job holds all of a node's, but a step gets only those that were asked for.
ranks=${GRPO_RANKS:-${SLURM_GPUS_ON_NODE:-1}}
all_servers=0
while read -r name its_ranks its_servers; do
  all_servers=$((all_servers + ${its_servers:-0}))
  if [ "$name" = "$SLURMD_NODENAME" ]; then
    ranks=$its_ranks
    servers=$its_servers
  fi
done <<<"${GRPO_SPLIT:-}"

if [ "$side" = learner ]; then
  GRPO_RANKS=$ranks exec "$launch/torchrun.sh" "$@"
fi
if [ -n "${GRPO_SPLIT:-}" ]; then
  # Both steps see all of the node's GPUs, and the ranks take the first ones.
  IFS=, read -ra gpus <<<"${CUDA_VISIBLE_DEVICES-$(seq --separator=, 0 $((SLURM_GPUS_ON_NODE - 1)))}"
  CUDA_VISIBLE_DEVICES=$(commas "${gpus[@]:ranks}")
  export CUDA_VISIBLE_DEVICES
  # A server makes room for its share of the episodes, and takes the pool to be `nodes` times `replicas` servers.
  set -- "$@" "generator.replicas=$servers" "generator.nodes=$((all_servers / servers))"
fi
exec "$python" -m grpo.main generator --config "$@"
