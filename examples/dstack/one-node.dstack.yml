# From the root of the checkout: dstack apply -f examples/dstack/one-node.dstack.yml
type: task
name: fsdpqlora-one-node
python: "3.12"
repos: [../..]
env: [HF_TOKEN, HUB_MODEL_ID, DISABLE_CUDA=1]
commands:
  - uv pip install --torch-backend auto .
  # The machine's disk goes with it, so the result is pushed.
  - fsdpqlora train --config examples/llama-2-70b.yaml --hub_model_id $HUB_MODEL_ID --output_dir run
  # A push that failed is tried again for an hour.
  - for _ in $(seq 12); do grep -q pushed_to run/run.json && break; sleep 300; fsdpqlora train --config run/run.json || true; done
  - grep -q pushed_to run/run.json
resources: {gpu: "nvidia:24GB..:2", memory: 32GB.., disk: 200GB.., shm_size: 8GB}
