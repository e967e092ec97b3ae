# Two 24 GB GPUs: python train.py --config examples/llama-2-70b.yaml
model_name: meta-llama/Llama-2-70b-hf
dataset: alpaca
context_length: 512
