name: distilled
encoder: sentence  # an alias that is resolved by language, a Hugging Face name, or a directory
layers: auto  # how many of the encoder's layers to run, or all. auto: all, or 0 for the Chinese default on a large corpus
width: 300  # the embedding dimension
scale: 0.7  # the typical magnitude of a vector component
corpus_share: 0.667  # the fraction of the dimensions that are word2vec and topic vectors, if the corpus has 300,000 tokens
epochs: 15  # of word2vec training
