# @package _global_
# Every hyperparameter that the paper states. The rest were chosen by cross-validation.
# for_model/ has those that apply only to some networks.
name: ${model.name}-paper
model:
  joint: false
  batch_size: 50
  lr: 5.0e-4
  init: paper
  # Not stated in the paper.
  epochs: 35
  averaging: 0.0
  l2: 0.0
  balance: 0.0
  tune_vectors: true
  vector_dropout: 0.5
cv:
  final: refit
