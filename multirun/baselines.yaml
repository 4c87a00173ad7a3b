# wandb sweep multirun/baselines.yaml, then wandb agent ID from the repository's root.
name: baselines
project: stancelab  # as for any other run; WANDB_PROJECT overrides it
program: src/train.py
method: grid
metric: {name: cv/f_avg, goal: maximize}
parameters:
  model: {values: [tan, lstme, lstm, nbow, svm, majority]}
  data: {values: [semeval, nlpcc]}
  seed: {values: [0, 1, 2, 3, 4]}
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - logger.mode=${oc.env:WANDB_MODE,online}
  - ${args_no_hyphens}
