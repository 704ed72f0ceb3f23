# GSM8K with an FP8 policy, on two 80 GB GPUs. This recipe has not been run.
kind: grpo
model: Qwen/Qwen3-8B
data: openai/gsm8k:main:train
eval_data: openai/gsm8k:main:test
template_arguments:
  enable_thinking: false
steps: 300
seed: 0
rewards: exact_answer
rollout:
  prompts: 32
  group_size: 8
  max_new_tokens: 768
  gpus: [1]  # Set it to null to share the trainer's GPU.
quant:
  format: fp8
  calibration_tokens: 131072
lora:
  rank: 32
  alpha: 64
draft:
  speculative_tokens: 3
  first_answers: 1024
  first_steps: 400
activation_checkpointing: true
eval_every: 25
save_every: 25
