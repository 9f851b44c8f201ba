# python examples/python/finetune.py --config examples/python/finetune.yaml
model: distilbert/distilgpt2
format: nf4
context: 128
batch_size: 4
updates: 60

lora:
  rank: 8
  alpha: 16
  dropout: 0.05

optimizer:
  name: adamw
  weight_decay: 0
  scheduler:
    scheduler_type: cosine
    learning_rate: 1e-3
    warmup_steps: 5
    steps: 60

accelerator:
  dtype: fp32
  verbose: no
