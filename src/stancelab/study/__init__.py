"""Sampling of posts for coding, agreement between coders, and estimation of each label's prevalence."""
