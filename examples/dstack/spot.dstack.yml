# From the root of the checkout: dstack apply -f examples/dstack/spot.dstack.yml
# It needs a volume of 200 GB named fsdpqlora, which keeps the model and the checkpoints.
type: task
name: fsdpqlora-spot
python: "3.12"
repos: [../..]
env: [HF_TOKEN, DISABLE_CUDA=1, HF_HOME=/volume/huggingface, XDG_CACHE_HOME=/volume/cache]
volumes: ["fsdpqlora:/volume"]
spot_policy: spot
retry: {on_events: [no-capacity, interruption], duration: 24h}
commands:
  - uv pip install --torch-backend auto .
  - exec fsdpqlora train --config examples/llama-2-70b.yaml --output_dir /volume/run --save_minutes 5
resources: {gpu: "nvidia:24GB..:2", memory: 32GB.., shm_size: 8GB}
