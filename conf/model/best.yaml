# The most accurate ensemble in cross-validation. With under 100 labelled rows, only the first member is used.
name: best
kind: ensemble
members:
  en: [{model: frozen, l2_multipliers: [1.0, 4.0]}, svm]
  other: [{model: frozen, l2: 1.0, l2_multipliers: [1.0, 4.0]}, svm]  # a weaker zero-shot head, so a smaller l2
