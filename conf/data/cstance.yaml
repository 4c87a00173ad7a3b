# @package _global_
# C-STANCE A: Chinese Weibo posts on unseen targets.
data:
  name: cstance
metric: macro_f1
cv:
  unseen_targets: true
