# Set _target_ to use any other Lightning logger.
name: tensorboard
_target_: pytorch_lightning.loggers.TensorBoardLogger
save_dir: null  # null: the run directory
