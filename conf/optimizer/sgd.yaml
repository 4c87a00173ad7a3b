_target_: torch.optim.SGD
lr: 0.1
momentum: 0.9
weight_decay: null  # null: the model's value
