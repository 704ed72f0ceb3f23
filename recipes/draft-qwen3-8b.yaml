# For one 80 GB GPU. Name your prompts on the command line: data=prompts.jsonl
kind: draft
model: Qwen/Qwen3-8B
data: prompts.jsonl
template_arguments: {enable_thinking: false}
method: dspark
prompts: 50000
states_gb: 30
steps: 8000
seed: 0
capacity: 8192
eval_every: 500
