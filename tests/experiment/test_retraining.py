"""The retrain command repeats a run's list values, whatever characters their items have."""

import shlex
from pathlib import Path

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st

from stancelab.configuration.overrides import escape_override, format_list_value
from stancelab.experiment.retraining import build_retrain_command
from stancelab.experiment.run_directory import read_run_config
from tests.helpers import write_rows
from tests.server.server_helpers import make_rows


def parse_targets(value):
    """Return the list that Hydra receives, and check that escaping it again changes nothing."""
    override = escape_override(f"data.targets={value}", is_multirun=False)
    assert escape_override(override, is_multirun=False) == override
    return OverridesParser.create().parse_override(override).value()


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ('["Guns, ammo", Tax]', ["Guns, ammo", "Tax"]),
        ("['Guns, ammo',Tax]", ["Guns, ammo", "Tax"]),
        ("[Women's rights,Farmers']", ["Women's rights", "Farmers'"]),
        ("['90s music,'80s music]", ["'90s music", "'80s music"]),
        (r"[C:\data\a[1].csv,b]", [r"C:\data\a[1].csv", "b"]),
        ("[]", []),
    ],
)
def test_escape_override_keeps_list_items(value, expected):
    assert parse_targets(value) == expected


@given(st.lists(st.text("a ,'\"\\[]", min_size=1, max_size=5), max_size=3))
def test_format_list_value_round_trips(items):
    assert parse_targets(format_list_value(items)) == items


def test_retrain_command_keeps_list_items(cli):
    targets = ["Guns, ammo", "Women's rights", "${tax}"]
    rows = [row for seed, target in enumerate(targets) for row in make_rows(9, seed=seed, target=target)]
    write_rows("train.csv", rows)
    correction_paths = [str(write_rows(name, rows[:1])) for name in ("first.csv", "second, final.csv")]
    overrides = ["data=custom", "data.train=train.csv", "model=majority", "cv.folds=2", "logger=none"]
    overrides += ["""data.train_targets=["Guns, ammo",Women's rights,${tax}]""", "data.corrections=first.csv"]
    cli("train", *overrides, "trainer.workers=1", "hydra.run.dir=run")
    cli(*shlex.split(build_retrain_command(Path("run"), Path(correction_paths[1])))[1:])
    settings = read_run_config(Path("run-corrected")).settings["data"]
    assert settings["train_targets"] == targets
    assert [Path(path).name for path in settings["corrections"]] == ["first.csv", "second, final.csv"]
