_target_: torch.optim.AdamW
lr: null  # null: the model's value
weight_decay: 0.01
