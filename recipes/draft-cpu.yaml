# A draft for a small model's own answers to made-up orders. It says that it has too little data.
kind: draft
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: data/orders.jsonl
steps: 60
seed: 0
max_new_tokens: 48
eval_every: 20
