name: lstm
kind: word_net
net: lstm
joint: auto
epochs: 10
batch_size: 50
lr: 4.0e-3
averaging: 2.0
l2: 1.0e-4
balance: 0.0
init: default
tune_vectors: false
vector_dropout: 0.4

# The net's own arguments.
hidden: 100
dropout: 0.5
peepholes: false
bidirectional: true
pooling: mean  # or last
