# For unlabelled targets, when other targets have labels. Selected by leave-one-target-out cross-validation.
name: zero_shot
kind: ensemble
members:
  en:
    - {model: frozen, l2: 8.0, no_stance_shift: [-1.5, -1.0, -0.5, 0.0]}
  other:
    - {model: frozen, l2: 8.0, no_stance_shift: [-1.5, -1.0, -0.5, 0.0]}
