# Brings an INT4 model back towards its original, on made-up data.
kind: distill
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: data/orders.jsonl
steps: 8
seed: 0
capacity: 512
eval_every: 4
save_every: 4
quant:
  format: int4
  calibration_tokens: 4096
