# From the root of the checkout: dstack apply -f examples/dstack/one-node.dstack.yml
type: task
name: fsdpqlora-one-node
python: "3.12"
repos: [../..]
env: [HF_TOKEN, HUB_MODEL_ID, DISABLE_CUDA=1]
commands:
  - uv pip install --torch-backend auto .
  # The machine's disk goes with it, so the result is pushed.
  - exec fsdpqlora train --config examples/llama-2-70b.yaml --hub_model_id $HUB_MODEL_ID
resources: {gpu: "nvidia:24GB..:2", memory: 32GB.., disk: 200GB.., shm_size: 8GB}
