_target_: torch.optim.lr_scheduler.CosineAnnealingLR
T_max: null  # null: the total length of training
eta_min: 0.0
interval: step  # or epoch
