# The students of experiment=student: two fast models that make different errors.
name: student
kind: ensemble
members:
  - {model: tan, dropout: 0.2, vector_dropout: 0.2, l2: 1.0e-5}  # a larger training set needs less regularization
  - svm
teacher: best
