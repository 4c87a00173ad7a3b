# @package _global_
# SemEval-2016 Task 6 B: trained on task A, tested on an unseen target.
data:
  name: semeval_b
cv:
  unseen_targets: true
