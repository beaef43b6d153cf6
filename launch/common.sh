# shellcheck shell=bash
# What the launchers share. torchrun hides the ranks' exit codes, so they decide from status.json.

# GRPO_PYTHON is the Python that has grpo; the default is the checkout's .venv, or else the one on the PATH.
python=${GRPO_PYTHON:-$(dirname "${BASH_SOURCE[0]}")/../.venv/bin/python}
[ -n "${GRPO_PYTHON:-}" ] || [ -x "$python" ] || python=python3

need_a_config() {
  [ $# -gt 0 ] || { echo "Give a config: ${0##*/} CONFIG [section.key=value ...]" >&2; exit 2; }
}

commas() { local IFS=,; echo "$*"; }

# Prints the address of the first of these Slurm nodes. Its name in Slurm need not be one that resolves.
address_of() { sinfo --all --noheader --Node --nodes="$1" --format=%o | sed -n 1p; }

# Takes the config and its overrides. A bad one ends the script here, once, and not on each rank.
find_run() {
  need_a_config "$@"
  run_dir=$("$python" -c '
import sys, grpo
try:
    print(grpo.load_config(sys.argv[1], sys.argv[2:]).run.dir)
except grpo.InputError as error:
    print("Error:", error, file=sys.stderr)
    sys.exit(2)' "$@") || exit
  updated_before=$(status_field updated)
  saved_before=$(status_field checkpoint_step)
}

status_field() {
  [ ! -e "$run_dir/status.json" ] ||
    "$python" -c 'import json, sys; print(json.load(open(sys.argv[1])).get(sys.argv[2]) or "")' "$run_dir/status.json" "$1"
}

# Prints the exit code that grpo itself would have had, given the launcher's.
outcome() {
  # A run that is refused, is finished already or stops early in its start leaves the status as it was.
  if [ "$1" = 2 ] || [ "$(status_field updated)" = "$updated_before" ]; then
    echo "$1"
    return
  fi
  case "$(status_field state) $(status_field stop_reason)" in
    finished* | "stopped request") echo 0 ;;
    "stopped time_limit") echo 75 ;;
    "stopped SIGHUP") echo 129 ;;
    "stopped SIGINT") echo 130 ;;
    "stopped SIGTERM") echo 143 ;;
    *) echo 1 ;;
  esac
}

# Sets `code`. A signal that is trapped ends `wait` early, so it waits again.
# shellcheck disable=SC2034
wait_for() {
  while code=0; wait "$1" || code=$?; kill -0 "$1" 2>/dev/null; do :; done
}

# An override that has the run save and stop a minute before Slurm would end the job.
slurm_time_limit() {
  local end
  end=$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs "$SLURM_JOB_ID" --format %e | sed -n 1p)
  if [[ $end =~ ^[0-9]+$ ]]; then
    local left=$((end - $(date +%s)))
    echo "run.time_limit=$((left > 120 ? left - 60 : left / 2))"
  else
    echo run.time_limit=null
  fi
}

# If the job has a second component, runs Ray on its nodes until the script ends, with the head here.
# Sets `on_ray` to the override that has the run use it, or to none.
# shellcheck disable=SC2034
start_ray() {
  on_ray=()
  [ "${SLURM_HET_SIZE:-1}" -gt 1 ] || return 0
  local ray_sh a_node address
  ray_sh=$(dirname "${BASH_SOURCE[0]}")/ray.sh
  a_node=$(address_of "$SLURM_JOB_NODELIST_HET_GROUP_1")
  # The head takes the address that leads to those nodes, and a free port. Connecting this socket sends nothing.
  address=$("$python" -c '
import socket, sys
towards = socket.socket(type=socket.SOCK_DGRAM)
towards.connect((sys.argv[1], 9))
print(*socket.create_server((towards.getsockname()[0], 0)).getsockname(), sep=":")' "$a_node")
  RAY_AUTH_TOKEN=$("$python" -c 'import secrets; print(secrets.token_hex(32))')
  export RAY_AUTH_TOKEN RAY_AUTH_MODE=token

  "$ray_sh" head "$address" &
  ray_head=$!
  trap stop_ray EXIT
  local deadline=$((SECONDS + 180))
  until pgrep --full "raylet .*--gcs-address=$address" >/dev/null; do
    if ! kill -0 "$ray_head" 2>/dev/null || [ "$SECONDS" -gt "$deadline" ]; then
      echo "Ray's head did not start (see above). It needs grpo's 'ray' extra in $python." >&2
      exit 1
    fi
    sleep 0.2 || true
  done
  # The step goes on when one of its nodes fails.
  srun --het-group=1 --ntasks-per-node=1 --whole --no-kill --kill-on-bad-exit=0 --wait=0 "$ray_sh" join "$address" &
  ray_nodes=$!
  on_ray=("workers.ray=$address")
}

stop_ray() {
  scancel --quiet --signal=TERM "$SLURM_JOB_ID_HET_GROUP_1" || true # it refuses once the job is ending
  kill "$ray_head" 2>/dev/null || true
  local deadline=$((SECONDS + 30))
  while kill -0 "$ray_head" 2>/dev/null || kill -0 "${ray_nodes:-}" 2>/dev/null; do
    [ "$SECONDS" -le "$deadline" ] || break
    sleep 0.2 || true
  done
}

# Takes the outcome, and exits. Only a run that was stopped from outside, and may get further, goes back in the queue.
requeue_or_exit() {
  if [ "$1" != 75 ] && [ "$1" != 143 ]; then
    exit "$1"
  elif [ "$(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T | sed -n 1p)" != RUNNING ]; then
    echo "Slurm is ending the job: it requeues one that it preempts, and not one that was cancelled."
  elif [ "$1" = 75 ] && [ "$(status_field checkpoint_step)" = "$saved_before" ]; then
    echo "Not requeued: no step finished within the time limit. Raise sbatch's --time." >&2
  elif [ "${SLURM_RESTART_COUNT:-0}" -ge "${GRPO_MAX_REQUEUES:-100}" ]; then
    echo "Not requeued: the job has started $((${SLURM_RESTART_COUNT:-0} + 1)) times. Raise GRPO_MAX_REQUEUES." >&2
  else
    echo "Requeueing, to resume from step $(status_field checkpoint_step)."
    scontrol requeue "$SLURM_JOB_ID"
  fi
  exit "$1"
}
