_target_: transformers.get_linear_schedule_with_warmup
num_warmup_steps: 0.1  # below 1, a fraction of the training steps
num_training_steps: null  # null: the total number of training steps
