"""Inputs, expected outputs and command lines for the tests of `model=llm`."""

from pathlib import Path

import numpy as np
from hypothesis import HealthCheck, settings

import stancelab
from tests.helpers import write_rows

VERB_BY_STANCE = {"FAVOR": "love", "AGAINST": "hate", "NONE": "saw"}
STANCES = list(VERB_BY_STANCE)
# One post for each stance.
TEXTS = ["I love them", "I hate them", "I saw them"]
# The probabilities of `TEXTS`, with and without the fake server's logprobs.
EXPECTED_PROBABILITIES = np.full((3, 3), 0.1) + 0.7 * np.eye(3)
NOMINAL_PROBABILITIES = np.full((3, 3), 0.05) + 0.85 * np.eye(3)
# Lets all examples of a property-based test share one server.
SHARED_SERVER_HYPOTHESIS_SETTINGS = settings(
    suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25
)


def make_labelled_rows(count=18, seed=0, targets=("cats", "dogs")):
    """Return rows that are not near duplicates, each with the fake server's keyword for its label."""
    letters = np.random.default_rng(seed).choice(list("bcdfgkmnprs"), (count, 3, 5))
    rows = []
    for index in range(count):
        stance = STANCES[index % 3]
        random_words = " ".join(map("".join, letters[index]))
        text = f"I {VERB_BY_STANCE[stance]} {random_words}"
        rows.append({"text": text, "target": targets[index % len(targets)], "stance": stance})
    return rows


def make_model(server, labels=None, codebook=None, **model_settings):
    """Return a zero-shot model that uses `server`. By default, it does not retry."""
    model_settings = {"url": server.url, "llm": "tiny", "retries": 0, **model_settings}
    overrides = {f"model.{key}": value for key, value in model_settings.items()}
    return stancelab.train(None, model="llm", labels=labels, codebook=codebook, settings=overrides)


def prepare_train_arguments(server, *overrides, rows=None):
    """Write `rows` to train.csv, and return the CLI arguments that train on them."""
    write_rows("train.csv", rows or make_labelled_rows())
    model_overrides = ["model=llm", f"model.url={server.url}", "model.llm=tiny"]
    data_overrides = ["data=custom", "data.train=train.csv", "cv.folds=3"]
    return ["train", *model_overrides, *data_overrides, "hydra.run.dir=run", *overrides]


def remove_arguments_with_prefix(arguments, prefix):
    """Return the `arguments` that do not start with `prefix`."""
    return [argument for argument in arguments if not argument.startswith(prefix)]


def find_files_containing(text, directory="."):
    """Return the files under `directory` that contain `text`."""
    return [path for path in Path(directory).rglob("*") if path.is_file() and text.encode() in path.read_bytes()]
