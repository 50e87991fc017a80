#!/bin/sh
# Your own launcher, once per host:
#   raybootstrap submit --launcher node -- sh examples/frameworks/torchrun.sh SCRIPT
exec torchrun --nnodes "$NNODES" --node-rank "$NODE_RANK" --nproc-per-node "$NPROC_PER_NODE" \
    --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT" "$@"
