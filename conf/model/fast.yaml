# A cascade: a base-size encoder runs on every post, and the large encoder of model=best only on uncertain posts.
name: fast
kind: ensemble
members:
  - {model: frozen, encoder: nli-base, l2: 1.0}
  - svm
second_opinion: {model: frozen, name: frozen-large}  # the fallback model; null: faster training, a smaller download
doubtful_share: 0.1  # the fraction of posts that go to the fallback model, in cross-validation
