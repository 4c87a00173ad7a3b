name: ${.net}
kind: word_net
net: lstme
joint: auto
epochs: 8
batch_size: 50
lr: 1.0e-2
averaging: 2.0
l2: 1.0e-4
balance: 0.0
init: default
tune_vectors: false
vector_dropout: 0.4

# Arguments of the network's constructor.
hidden: 100
dropout: 0.5
peepholes: false
bidirectional: true
pooling: mean  # or last
target_scale: auto  # multiplies the target embedding z: 1 in a joint model, else 0.1
