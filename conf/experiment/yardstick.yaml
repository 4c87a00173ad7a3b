# @package _global_
# The same workload as the speed baseline, benchmarks/textbook_tan.py.
defaults:
  - override /embeddings: random

name: yardstick
model:
  joint: false
  epochs: 10
  batch_size: 50
  lr: 5.0e-4
  averaging: 0.0
  l2: 0.0
  balance: 0.0
  tune_vectors: true
  vector_dropout: 0.0
  hidden: 100
  dropout: 0.5
embeddings:
  scale: 1.0
cv:
  folds: 5
  final: folds
  select: false
