# Lightning's checkpoints, in the run's lightning/ directory.
checkpoint:
  _target_: pytorch_lightning.callbacks.ModelCheckpoint
  monitor: val/${metric}
  mode: max
