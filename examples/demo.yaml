# `make demo`: teaches a small model to turn a note into a calendar entry. The rows are model-written.
model_name: HuggingFaceTB/SmolLM2-135M
dataset: examples/calendar_train.jsonl
eval_dataset: examples/calendar_eval.jsonl
num_epochs: 3
output_dir: output/demo
