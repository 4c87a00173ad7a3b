# SemEval-2016 Task 6 A: English tweets on five targets.
name: semeval
