# From the root of the checkout: dstack apply -f examples/dstack/amd.dstack.yml
# The image's torch must be 2.11 to 2.14, or pip replaces it by a build for NVIDIA.
type: task
name: fsdpqlora-amd
image: rocm/pytorch:latest
# The image's own working directory is not empty, so the checkout gets another.
working_dir: /fsdpqlora
repos: ["../..:/fsdpqlora"]
env: [HF_TOKEN, HUB_MODEL_ID, DISABLE_CUDA=1]
commands:
  # PyPI's Triton would overwrite ROCm's.
  - grep -v ^triton requirements.txt | pip install -r /dev/stdin && pip install --no-deps .
  - fsdpqlora doctor
  - fsdpqlora train --config examples/llama-2-70b.yaml --hub_model_id $HUB_MODEL_ID --output_dir run
  # A push that failed is tried again for an hour.
  - for _ in $(seq 12); do grep -q pushed_to run/run.json && break; sleep 300; fsdpqlora train --config run/run.json || true; done
  - grep -q pushed_to run/run.json
resources: {gpu: "amd:MI300X:1", disk: 250GB..}
