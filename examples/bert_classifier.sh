#!/usr/bin/env bash
# Starts bert_classifier.py with torchrun, which must be on PATH. The arguments are the example's:
#
#   examples/bert_classifier.sh --train_file reviews.csv --root_dir runs/reviews
#
# For an elastic job, run the same command on each host, with a --root_dir that all of them share:
#
#   RDZV_ENDPOINT=host1:29400 NNODES=1:4 examples/bert_classifier.sh ...
#
# WORKERS_PER_NODE  default: one for each GPU, or without GPUs for each CPU
# RDZV_ENDPOINT     HOST:PORT of one of the hosts; default: this machine alone
# NNODES            with an endpoint: the number of hosts, or MIN:MAX
# RDZV_ID           with an endpoint: the job's name; default: bert
# MAX_RESTARTS      with an endpoint; default: 10

set -euo pipefail

# How long torchrun lets its workers finish a step and save.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-240}
options=(--nproc-per-node="${WORKERS_PER_NODE:-auto}" --rdzv-backend=c10d)

if [[ -n ${RDZV_ENDPOINT:-} && -n ${NNODES:-} ]]; then
    export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 # lets a host join a running job
    options+=(--nnodes="$NNODES" --max-restarts="${MAX_RESTARTS:-10}")
    options+=(--rdzv-endpoint="$RDZV_ENDPOINT" --rdzv-id="${RDZV_ID:-bert}")
elif [[ -n ${RDZV_ENDPOINT:-}${NNODES:-} ]]; then
    echo "error: several hosts need both RDZV_ENDPOINT=HOST:PORT and NNODES=MIN:MAX." >&2
    exit 2
else
    # The workers listen on loopback only. torchrun has no such option for its own store.
    loopback=lo
    [[ $OSTYPE != darwin* ]] || loopback=lo0
    export GLOO_SOCKET_IFNAME=$loopback NCCL_SOCKET_IFNAME=$loopback
    options+=(--nnodes=1 --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1)
fi

# torchrun reads arguments as templates, in which $$ stands for $.
arguments=("$(dirname -- "${BASH_SOURCE[0]}")/bert_classifier.py" "$@")
exec torchrun "${options[@]}" -- "${arguments[@]//\$/\$\$}"
