# Two 24 GB GPUs and 64 GiB of RAM: python train.py --config examples/gpt-oss-120b.yaml
model_name: openai/gpt-oss-120b
dataset: alpaca
