"""Static word embeddings: read from a file, trained on a corpus, or distilled from an encoder."""
