name: ${.net}
kind: word_net
net: nbow
joint: auto
epochs: 25
batch_size: 50
lr: 2.0e-3
averaging: 2.0
l2: 1.0e-4
balance: 0.5
init: default
tune_vectors: false
vector_dropout: 0.4

# Arguments of the network's constructor.
dropout: 0.2
