name: entailment
kind: entailment
encoder: nli
