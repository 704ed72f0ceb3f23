# A DiffusionGemma of 1.4M parameters learns 6x6 Sudoku from random weights.
kind: diffusion
model: random
shape:
  layers: 6
  width: 128
  canvas: 37  # a solution and its end token
data: sudoku:6x6
puzzles: 240000
steps: 7500  # about 45 minutes on two cores.
seed: 0
capacity: 3584  # 32 puzzles
loss:
  encoder_loss_weight: 0  # The answer is one canvas, so the encoder never reads it.
learning_rate: 2e-3
warmup_steps: 60
weight_decay: 0.1
eval_examples: 500
eval_every: 500
save_every: 500
