# @package _global_
# VAST: English newspaper comments on thousands of targets.
data:
  name: vast
metric: macro_f1
cv:
  unseen_targets: true
