defaults:
  - _self_
  - embeddings: distilled
  - data: sample
  - model: tan
  - trainer: cpu
  - logger: wandb
  - optimizer: null
  - scheduler: null
  - callbacks: null
  - experiment: null
  - optional experiment/for_model: ${experiment}-${model}
  - search: null
  - launcher: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

name: ${model.name}  # the run's name in tables
seed: 0
metric: f_avg  # or macro_f1, accuracy, mcc: used for model selection, searches and tables
score_test: true  # a sweep over hyperparameters turns this off
evaluation: null  # leave_one_target_out or cross_target: test only on targets that a model was not trained on

data:
  labels: null  # custom labels, such as [a,b,c,d]; or a mapping, such as {1:FAVOR,-1:AGAINST,0:NONE}
  codebook: null  # a YAML file that defines each label
  corrections: null  # files whose labels replace the training file's, such as a corrected output of predict
  language: null  # en, zh, de, ... or other; null: identified from the posts
  shots: null  # train on only N random labelled rows per target
  train_targets: null  # use only these targets' rows
  test_targets: null

cv:
  enabled: true  # false: a single fit on all training rows, with no selection, calibration or cross-validated score
  folds: 5
  final: folds  # folds: average the fold models; refit: one model trained on all training rows
  compare_refit: false  # also score a refit on the test set
  select: true  # cross-validation selects the epoch or regularization strength; false: the last value
  unseen_targets: false  # hold out whole targets, and let the model accept any target
  near_copies: true  # near duplicates, which differ in a few characters, share a fold, as retweets always do

hydra:
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: multirun/${now:%Y-%m-%d_%H-%M-%S}
    subdir: ""  # empty: each job's directory is named after its content
  output_subdir: null
  job:
    name: stancelab
    chdir: false
  callbacks:
    sweep:
      _target_: stancelab.experiment.hydra_job.SweepCallback
      results_name: .jobs-${now:%H-%M-%S-%f}
  help:
    template: |
      usage: stancelab train [-m] [GROUP=CHOICE ...] [KEY=VALUE ...]

        stancelab train data=custom data.train=posts.csv [data.test=held_out.csv] hydra.run.dir=my-run
        stancelab train data=semeval experiment=best
        stancelab train -m model=tan,lstme data=nlpcc seed=0,1,2

      Groups
      $APP_CONFIG_GROUPS
      Keys, with their values for this command line
      $CONFIG
