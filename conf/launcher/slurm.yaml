# @package _global_
# One Slurm array task per job. Add your site's hydra.launcher.partition=NAME or account=NAME.
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  launcher:
    timeout_min: 120
    cpus_per_task: 2
    mem_gb: 8
    array_parallelism: 64
