# @package _global_
# Runs jobs in parallel on this machine. joblib divides the cores between them.
defaults:
  - override /hydra/launcher: joblib

hydra:
  launcher:
    n_jobs: -1
    batch_size: 1
