# LoRA on one 80 GB GPU. This recipe has not been run.
kind: sft
model: Qwen/Qwen3-8B
data: openai/gsm8k:main:train
eval_data: openai/gsm8k:main:test
steps: 200
seed: 0
capacity: 4096
rows_per_step: 4
lora:
  rank: 16
  alpha: 32
learning_rate: 2e-4
eval_every: 50
save_every: 50
