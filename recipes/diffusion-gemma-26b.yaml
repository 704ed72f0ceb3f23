# LoRA on one 80 GB GPU. docs/diffusion.md works out its memory. It has not run on the real weights.
kind: diffusion
model: google/diffusiongemma-26B-A4B-it
data: openai/gsm8k:main:train
eval_data: openai/gsm8k:main:test
steps: 300
seed: 0
capacity: 8192
rows_per_step: 2
lora:
  rank: 16
  alpha: 32
activation_checkpointing: true
learning_rate: 1.5e-4
eval_every: 50
save_every: 50
