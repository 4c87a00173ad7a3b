# @package _global_
# A smoke test: checks in seconds that a model runs end to end. Its scores are not meaningful.
defaults:
  - override /embeddings: random

trainer:
  max_epochs: 2
cv:
  folds: 2
