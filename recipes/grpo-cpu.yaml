# An INT8 SmolLM2 learns to name the largest of four numbers, and a draft keeps up with it.
kind: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: generated:largest
steps: 16
seed: 0
rewards: exact_answer
rollout:
  prompts: 8
  group_size: 8
  max_new_tokens: 24
quant:
  format: int8
draft:
  speculative_tokens: 2
  first_answers: 128
  first_steps: 40
learning_rate: 2e-5
eval_examples: 128
eval_every: 8
save_every: 8
