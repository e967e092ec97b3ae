# python examples/with_torchrunx.py examples/gpt2-wikitext.yaml
model_name: openai-community/gpt2
train_type: full
dataset: Salesforce/wikitext
dataset_config: wikitext-2-raw-v1
eval_split: validation
packing: true
batch_size: 4
lr: 5e-5
