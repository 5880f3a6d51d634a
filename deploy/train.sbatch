#!/bin/bash
# Trains on SLURM with one torchrun on each node, through as many time limits as it takes.
# Submit it from a shared folder, with torchrun on PATH. The arguments go to alf_ddp.train:
#
#   sbatch --nodes=4 deploy/train.sbatch --gin_file ac_breakout.gin --root_dir runs/breakout
#
# WORKERS_PER_NODE  default: one for each GPU of the job, or without GPUs for each CPU
# MAX_REQUEUES      default: 100; ends a job whose time limit is too short to get anywhere
#
#SBATCH --job-name=alf-ddp
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

set -euo pipefail
: "${SLURM_JOB_ID:?is not set. Submit this script with sbatch.}"

# How long torchrun lets its workers save; its own 30 s can be too few for a replay buffer.
# Keep it below the seconds of --signal.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=240

cpus=${SLURM_CPUS_PER_TASK:-1}
nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
options=(
    --nnodes="$SLURM_JOB_NUM_NODES"
    --nproc-per-node="${WORKERS_PER_NODE:-${SLURM_GPUS_ON_NODE:-$cpus}}"
    --master-addr="${nodes%%$'\n'*}"
    --master-port=$((20000 + SLURM_JOB_ID % 10000))
    # SIGUSR1 would otherwise kill torchrun, and its workers with it.
    "--signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1"
)
# A requeued job keeps its number, and so this folder. A later --root_dir wins.
# torchrun reads arguments as templates, in which $$ stands for $.
arguments=(--root_dir="runs/slurm-$SLURM_JOB_ID" "${@//\$/\$\$}")

# shellcheck disable=SC2016  # each node expands its own number
srun --cpus-per-task="$cpus" --kill-on-bad-exit=0 --wait="$TORCH_ELASTIC_SHUTDOWN_TIMEOUT" \
    bash -c 'exec torchrun --node-rank="$SLURM_NODEID" "$@"' torchrun \
    "${options[@]}" -m alf_ddp.train "${arguments[@]}" &
step=$!

# The time limit is near. srun passes SIGUSR1 on to the nodes; on SIGTERM it would kill them.
warned=false
trap '$warned || kill -USR1 "$step" 2>/dev/null || true; warned=true' USR1
# Preemption or scancel. SLURM signals the nodes itself, and decides itself whether to requeue.
# This shell only has to outlive the save.
terminated=false
trap 'terminated=true' TERM

# Each signal interrupts `wait`.
while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done
status=0
wait "$step" || status=$?

# Preemption with a grace time signals only the nodes, and takes a job that then ends for failed.
preempted() {
    [[ $(SLURM_TIME_FORMAT=standard scontrol show job "$SLURM_JOB_ID") == *" PreemptTime="[0-9]* ]]
}

# torchrun gives 1 for a saved run, bad input and a failure alike, so its status cannot tell.
if ((status != 0)) && { $warned || preempted; } && ! $terminated; then
    if ((${SLURM_RESTART_COUNT:-0} < ${MAX_REQUEUES:-100})); then
        echo "Requeueing job $SLURM_JOB_ID. The run will resume."
        scontrol requeue "$SLURM_JOB_ID"
        exit 0
    fi
    echo "error: the job has reached MAX_REQUEUES. To go on, submit it with its --root_dir." >&2
fi
exit "$status"
