name: file
path: ???  # a word2vec, GloVe, fastText or gensim file, or a gensim-data name
limit: null  # read only the first N words, for a smaller saved model
scale: null  # rescale the table to this typical magnitude of a vector component; null: keep the file's values
