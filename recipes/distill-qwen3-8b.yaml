# NVFP4 with an FP8 KV cache, on one 80 GB GPU. This recipe has not been run.
kind: distill
model: Qwen/Qwen3-8B
data: openai/gsm8k:main:train
eval_data: openai/gsm8k:main:test
steps: 200
seed: 0
capacity: 4096
rows_per_step: 2
lora:
  rank: 16
eval_every: 50
save_every: 50
quant:
  format: nvfp4
  kv_cache: true
  calibration_tokens: 131072
