# @package _global_
# COVID-19: English tweets on four targets. Its official scores are per target.
data:
  name: covid19
metric: macro_f1
