# wandb sweep multirun/hyperparameters.yaml, then wandb agent ID from the repository's root.
name: hyperparameters
project: stancelab  # as for any other run; WANDB_PROJECT overrides it
program: src/train.py
method: bayes
run_cap: 60
metric: {name: cv/f_avg, goal: maximize}
parameters:
  model: {value: tan}
  data: {value: semeval}
  model.lr: {distribution: log_uniform_values, min: 0.0003, max: 0.01}
  model.l2: {distribution: log_uniform_values, min: 0.0000001, max: 0.001}
  model.dropout: {min: 0.0, max: 0.7}
  model.vector_dropout: {min: 0.0, max: 0.5}
  model.tune_vectors: {values: [false, true]}
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - logger.mode=${oc.env:WANDB_MODE,online}
  - score_test=false
  - ${args_no_hyphens}
