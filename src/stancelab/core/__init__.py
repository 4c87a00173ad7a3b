"""Data types (posts, labels, predictions) and the base classes of learners and predictors. Imports no torch."""
