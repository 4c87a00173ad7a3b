"""Utilities for the filesystem, caches, console output, processes, devices and validation."""
