name: svm
kind: svm
joint: auto
c: [0.3, 3.0, 1.0]  # cross-validation selects one value
balance: 0.5
