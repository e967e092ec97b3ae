# sbatch examples/cluster/one-node.sbatch --config examples/llama-3-8b-alpaca.yaml
model_name: meta-llama/Meta-Llama-3-8B
train_type: qlora
dataset: alpaca
packing: true
context_length: 1024
lr_scheduler: cosine
eval_fraction: 0.01
eval_steps: 100
