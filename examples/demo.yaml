# `make demo`: teaches a small model to turn a note into a calendar entry. The rows are model-written.
model_name: HuggingFaceTB/SmolLM2-135M
train_type: qlora
dataset: examples/calendar_train.jsonl
eval_dataset: examples/calendar_eval.jsonl
batch_size: 4
num_epochs: 2
lora_rank: 16
lora_alpha: 32
lr: 5e-4
output_dir: output/demo
