# From the root of the checkout: dstack apply -f examples/dstack/many-nodes.dstack.yml
# It needs a fleet with `placement: cluster`.
type: task
name: fsdpqlora-many-nodes
nodes: 2
python: "3.12"
repos: [../..]
env: [HF_TOKEN, HUB_MODEL_ID, DISABLE_CUDA=1]
commands:
  - uv pip install --torch-backend auto .
  - >-
    torchrun --nnodes $DSTACK_NODES_NUM --node-rank $DSTACK_NODE_RANK --nproc-per-node $DSTACK_GPUS_PER_NODE
    --master-addr $DSTACK_MASTER_NODE_IP --master-port 29500
    -m fsdpqlora train --config examples/llama-2-70b.yaml --sharding_strategy hybrid_full_shard --hub_model_id $HUB_MODEL_ID --output_dir run
  - if [ $DSTACK_NODE_RANK != 0 ]; then exit 0; fi
  # A push that failed is tried again for an hour.
  - for _ in $(seq 12); do grep -q pushed_to run/run.json && break; sleep 300; fsdpqlora train --config run/run.json || true; done
  - grep -q pushed_to run/run.json
resources: {gpu: "nvidia:24GB..:2", memory: 32GB.., disk: 200GB.., shm_size: 8GB}
