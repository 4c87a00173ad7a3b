name: finetuned
kind: finetuned
encoder: nli-base
zero_shot: true  # keep an NLI encoder's head if the labels are stances; false: a new head on the mean hidden state
train_layers: 8  # fine-tune only the top N layers; null: all
lora_rank: null  # train adapters of this rank instead of the layers' weights; needs the lora extra
lora_alpha: 32
epochs: auto  # 1, or with under 1,200 training rows enough epochs to reach that many, up to 10
batch_size: 8
accumulate_grad_batches: 1  # batches per optimizer step
lr: auto  # 6.0e-5, or 2.0e-4 with lora_rank
averaging: 0.0
weight_decay: 0.01
dropout: 0.1
balance: 0.0
