"""Hydra configuration groups, packaged as stancelab.conf."""
