# @package _global_
# P-Stance: English tweets on three politicians. Its official score is the mean over targets.
data:
  name: pstance
  labels: [FAVOR, AGAINST]
