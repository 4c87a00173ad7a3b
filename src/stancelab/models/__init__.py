"""One package for each model kind, with the modules `settings`, `learner` and `predictor`.

`core/registry.py` lists the kinds.

A package's `__init__` describes the kind to reports, and imports no heavy library. The first line of its docstring is
the default summary. The rest is optional:

- `summarize_member(member)` returns the summary, where it depends on the model's settings.
- `describe_member(member)` returns a longer noun phrase, for a methods paragraph.
- `REFERENCES` maps each in-text citation of that phrase to its `core.references.Reference`.
- `CHECKPOINT_PHRASE` names the hyperparameter that validation selects, such as "the number of epochs".
- `OPTIMIZER_NAME` is the default optimizer of a kind whose settings have `lr`, `batch_size` and `epochs`.

`member` holds the model's settings and its learner's metadata. Any key may be missing.
"""
