"""Several models, blended.

This kind has only settings: each member uses the learner, predictor and description of its own kind.
"""
