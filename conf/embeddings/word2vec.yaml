name: word2vec
width: 300  # the embedding dimension
scale: 0.7  # the typical magnitude of a vector component
epochs: 15
