# @package _global_
model:
  hidden: 100
  attention: paper
  peepholes: true
  divide_by_length: false  # Eq. 6's "average" is read as the weighted average
  # Not stated in the paper.
  epochs: 12
  averaging: 2.0
  tune_vectors: false
embeddings:
  scale: 5.0  # not stated; large inputs make up for the small initial weights and learning rate
