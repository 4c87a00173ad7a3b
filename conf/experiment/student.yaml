# @package _global_
# Distillation: also trains on the teacher's predictions for the unlabelled posts. model=NAME selects the student.
defaults:
  - override /model: student

name: student
model:
  teacher: best
  max_taught: null  # the maximum number of unlabelled posts that the teacher labels
cv:
  final: refit
