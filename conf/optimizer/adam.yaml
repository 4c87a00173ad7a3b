_target_: torch.optim.Adam
lr: null  # null: the model's value
weight_decay: null
