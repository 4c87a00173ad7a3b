# @package _global_
# A grid search over a word-level network's hyperparameters.
score_test: false
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.lr: 5e-4,2e-3
      model.tune_vectors: false,true
      model.vector_dropout: 0.2,0.4
