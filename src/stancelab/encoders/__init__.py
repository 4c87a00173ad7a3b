"""Pretrained transformer encoders."""
