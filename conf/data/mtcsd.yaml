# MT-CSD: English Reddit threads on five targets, split by thread. Its official score is the mean over targets.
name: mtcsd
use_context: true  # false: each reply is read alone
