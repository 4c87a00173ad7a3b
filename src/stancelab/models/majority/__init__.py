"""Each target's most frequent training label.

This is the shortest example of a kind.
"""
