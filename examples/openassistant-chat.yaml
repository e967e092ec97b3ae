# With HF_TOKEN and WANDB_API_KEY set: python train.py --config examples/openassistant-chat.yaml --hub_model_id YOU/NAME
# The rows are text in ChatML, which is this model's own form.
model_name: Qwen/Qwen3-8B
dataset: OpenAssistant/oasst_top1_2023-08-25
response_template: "<|im_start|>assistant\n"
eval_split: test
eval_steps: 200
log_to: wandb
