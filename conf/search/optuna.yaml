# @package _global_
# Optuna's search over a word-level network's hyperparameters.
defaults:
  - override /hydra/sweeper: optuna

score_test: false
hydra:
  mode: MULTIRUN
  sweeper:
    direction: maximize
    n_trials: 30
    n_jobs: 2
    # With no storage and a fixed seed, a repeated search replays its finished trials and then continues.
    sampler:
      seed: 0
    params:
      model.lr: tag(log, interval(3e-4, 1e-2))
      model.l2: tag(log, interval(1e-7, 1e-3))
      model.dropout: interval(0.0, 0.7)
      model.vector_dropout: interval(0.0, 0.5)
      model.tune_vectors: choice(false, true)
