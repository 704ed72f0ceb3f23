# A DiffusionGemma of 1.4M parameters learns 4x4 Sudoku from random weights, on two cores.
kind: diffusion
model: random
shape:
  layers: 6
  width: 128
  canvas: 17  # a solution and its end token
data: sudoku:4x4
puzzles: 40000
steps: 1200
seed: 0
capacity: 1664  # 32 puzzles
loss:
  encoder_loss_weight: 0  # The answer is one canvas, so the encoder never reads it.
learning_rate: 2e-3
weight_decay: 0.1
eval_examples: 500
eval_every: 200
save_every: 200
