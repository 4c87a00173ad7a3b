"""Cross-validation, calibration and distillation, shared by all model kinds."""
