"""Runs BERT-like encoders on a CPU, with int8 matrix multiplication.

The integer sums are exact, and all other arithmetic consists of IEEE operations in a fixed order. A post's hidden
states are therefore bit-identical on any processor and in any batch.
"""
