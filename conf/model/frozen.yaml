name: frozen
kind: frozen
encoder: nli  # an alias (nli, nli-base, sentence) that is resolved by language, a Hugging Face name, or a directory
hypotheses: [favor]  # each post is encoded once per hypothesis (favor, against); [] encodes the post alone
zero_shot: true  # start from the zero-shot head, if the encoder and the labels allow one
l2: 2.0  # given a list, cross-validation selects one value
l2_multipliers: [1.0]  # with 5,000 training rows, cross-validation selects one of these multiples of l2
no_stance_shift: 0.0  # added to the logit of NONE; given a list and 500 rows, cross-validation selects one value
balance: 0.5
