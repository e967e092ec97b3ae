# `make demo`: teaches a small model to turn a message into an order. The rows are model-written.
model_name: HuggingFaceTB/SmolLM2-135M
dataset: examples/orders.csv
eval_fraction: 0.2
output_dir: output/demo
