accelerator: cpu
precision: auto  # frozen encoders in int8 on a CPU; other models in bf16 if the hardware supports it. Or fp32, bf16
max_epochs: null  # null: model.epochs
workers: auto  # processes that train folds in parallel; results don't depend on it
bucket_batches: true  # batch posts of similar length; false: plain shuffling
# Any other argument of Lightning's Trainer needs the prefix +, as in +trainer.gradient_clip_val=1
