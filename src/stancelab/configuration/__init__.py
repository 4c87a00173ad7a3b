"""Composition and validation of the Hydra configuration in conf/."""
