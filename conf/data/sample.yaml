# @package _global_
# Bundled, model-written posts in English and Chinese. For trying things out: not a benchmark.
defaults:
  - override /embeddings: word2vec

data:
  name: sample
