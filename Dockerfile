# docker build -t fsdpqlora .
# torch's default build needs driver 580. For 525 to 579, add: --build-arg TORCH_INDEX=https://download.pytorch.org/whl/cu126
FROM python:3.12-slim

# Triton compiles its launchers with gcc.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev git && rm -rf /var/lib/apt/lists/*

ARG TORCH_INDEX
RUN pip install --no-cache-dir ${TORCH_INDEX:+--index-url $TORCH_INDEX} 'torch>=2.11,<2.15' torchvision
COPY . /opt/fsdpqlora
RUN DISABLE_CUDA=1 pip install --no-cache-dir /opt/fsdpqlora

ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
WORKDIR /workspace
CMD ["fsdpqlora", "doctor"]
