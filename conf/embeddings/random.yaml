name: random
width: 300  # the embedding dimension
scale: 0.3  # the typical magnitude of a vector component
