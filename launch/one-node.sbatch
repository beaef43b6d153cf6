#!/usr/bin/env bash
# The learner and its generators on one node. It saves and requeues itself at the time limit and on preemption.
#
#   GRPO_RANKS=4 sbatch --gpus-per-node=8 launch/one-node.sbatch CONFIG generator.replicas=4
#
# It takes all of a node's cores and memory. For a part, add --exclusive=user --cpus-per-task=N --mem=SIZE.
# To run your code on CPU nodes, on Ray, add those before the script: `: --nodes=4 --exclusive --no-kill`.
# Submit it from the checkout, or set GRPO_LAUNCH to this folder: Slurm runs a copy of the script.
#SBATCH --job-name=grpo
#SBATCH --nodes=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
launch=${GRPO_LAUNCH:-launch}
# shellcheck source=launch/common.sh
source "$launch/common.sh"
if [ -n "${GRPO_GENERATOR_GPUS:-}" ]; then
  echo "Error: GRPO_GENERATOR_GPUS is for multi-node.sbatch. Here, set GRPO_RANKS and generator.replicas." >&2
  exit 2
fi
find_run "$@"
trap : TERM # the run has the signal too; this script must outlast its save
start_ray

srun --ntasks=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" \
  "$launch/torchrun.sh" "$1" "$(slurm_time_limit)" "${on_ray[@]}" "${@:2}" &
wait_for $!
requeue_or_exit "$(outcome "$code")"
