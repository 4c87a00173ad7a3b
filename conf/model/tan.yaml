name: ${.net}
kind: word_net
net: tan  # or a custom network, as module.Class
joint: auto  # true: one model for all targets; auto: only when targets are too small or too many
epochs: 8  # the maximum; cross-validation selects the epoch
batch_size: 50
lr: 4.0e-3
averaging: 2.0  # predict with a moving average of the weights over about N epochs; 0: disabled
l2: 1.0e-4  # λ in the loss term λ‖θ‖²
balance: 0.5  # the exponent of the class weights; 1 weights each target's labels equally in the loss
init: default  # paper: U(-0.01, 0.01)
tune_vectors: false
vector_dropout: 0.4

# Arguments of the network's constructor.
hidden: 100
dropout: 0.5
attention: auto  # paper, target, or auto: the paper's, except in a joint model
peepholes: false
divide_by_length: false
target_scale: auto  # multiplies the target embedding z, with attention=target: 1 in a joint model, else 0.1
