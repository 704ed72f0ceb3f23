# Teaches a small model to answer an order with one line of fields. The data is made up.
kind: sft
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: data/orders.jsonl
steps: 24
seed: 0
capacity: 512
learning_rate: 2e-4
eval_every: 8
save_every: 8
