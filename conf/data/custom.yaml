name: custom
train: null  # each of these four is a file, a [list,of,files] or a pattern such as posts-*.csv
dev: null  # a fixed validation set, which replaces cross-validation
test: null
unlabelled: null
target: null  # the target of rows that name none
targets: null  # the [list,of,targets] of a file with a label column for each
columns:  # null: detected from common column names
  text: null
  target: null
  label: null  # several columns, such as [a,b,c], are combined by majority vote
  id: null
  group: null  # rows with the same value here, such as a thread or an author, share a fold
  context: null  # the text that a post replies to
  parent: null  # the ID of the post that it replies to, in the same file
  coder: null  # for long-format tables, with one row per post and coder
encoding: null
sheet: null
