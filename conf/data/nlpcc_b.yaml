# @package _global_
# NLPCC-2016 Task 4 B: trained on task A, tested on two unseen targets.
data:
  name: nlpcc_b
cv:
  unseen_targets: true
