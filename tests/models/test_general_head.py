"""The recipe that selects and fits the general heads, and the heads that it has written."""

import importlib
import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from sklearn.linear_model import Ridge

from stancelab import StanceModel
from stancelab.encoders.hub import ENCODERS_BY_ROLE
from stancelab.models.entailment import zero_shot
from tests.helpers import REPOSITORY_ROOT, read_sample_rows, write_rows

RECIPE_DIRECTORY = REPOSITORY_ROOT / "recipes" / "general_head"
BENCHMARK_TARGET_PATTERN = re.compile(
    "trump|clinton|biden|sanders|fauci|atheis|abortion|feminis|climate change|global warming"
    "|iphone|二胎|鞭炮|叙利亚|禁摩|转基因|朝鲜",
    re.IGNORECASE,
)


@pytest.fixture
def build(monkeypatch):
    """The module build.py, which validate.py imports by that name."""
    monkeypatch.syspath_prepend(RECIPE_DIRECTORY)
    yield importlib.import_module("build")
    del sys.modules["build"]


@pytest.fixture
def validate(build):
    """The module validate.py."""
    yield importlib.import_module("validate")
    del sys.modules["validate"]


@pytest.fixture
def small_recipe(build, tiny_encoder_directory, monkeypatch):
    """Make the recipe fit the English `nli` head on the tiny encoder and 60 rows of each file, in heads/."""
    load_all_posts = build.load_model_written_posts
    monkeypatch.setattr(build, "load_model_written_posts", lambda *file_stems: load_all_posts(*file_stems)[:60])
    monkeypatch.setitem(ENCODERS_BY_ROLE, "nli", dict.fromkeys(ENCODERS_BY_ROLE["nli"], str(tiny_encoder_directory)))
    monkeypatch.setitem(build.HEAD_SPECS, ("nli", "en"), build.HeadSpec((1, 2), build.HeadSettings(2, 1, 2, l2=0.01)))
    Path("heads").mkdir()
    monkeypatch.setattr(build, "HEADS_DIRECTORY", Path("heads"))
    monkeypatch.setattr(zero_shot, "HEADS_DIRECTORY", Path("heads"))
    write_news_file([("Ada Okoro spoke on Monday.", "Ada Okoro", "Ada Okoro", 4)])


def write_news_file(rows):
    """Write rows of (sentence, person, mention, polarity) in NewsMTSC's format, and return the path."""
    lines = []
    for sentence, person, mention, polarity in rows:
        target = {"Input.gid": f"news_1_{person}_0_5", "mention": mention, "polarity": float(polarity)}
        lines.append(json.dumps({"sentence_normalized": sentence, "targets": [target]}))
    path = Path("news.jsonl")
    path.write_text("\n".join(lines), encoding="utf-8")
    return path


def run_script(module, monkeypatch, *arguments):
    """Call the `main` of a recipe script, without its process-wide configuration."""
    monkeypatch.setattr(module, "configure_cli_process", lambda: None)
    monkeypatch.setattr(sys, "argv", ["script.py", *map(str, arguments)])
    module.main()


def test_bundled_heads_match_recipe(build):
    for (role, language), spec in build.HEAD_SPECS.items():
        encoder_name = ENCODERS_BY_ROLE[role][language].rpartition("/")[2]
        head = load_file(zero_shot.HEADS_DIRECTORY / f"{encoder_name}.safetensors")
        assert tuple(head["layers"]) == spec.layers
        assert head["slopes"].shape == (len(head["mean"]), 3)
        offsets = [0, spec.settings.against_offset, spec.settings.none_offset]
        np.testing.assert_allclose(head["bias"] - 1 / 3, offsets, atol=1e-6)


def test_bundled_heads_cover_default_nli_encoders():
    encoder_names = {*ENCODERS_BY_ROLE["nli"].values(), *ENCODERS_BY_ROLE["nli-base"].values()}
    expected = {f"{name.rpartition('/')[2]}.safetensors" for name in encoder_names}
    assert {path.name for path in zero_shot.HEADS_DIRECTORY.iterdir()} == expected


def test_bundled_heads_total_under_10_mb():
    assert 0 < sum(path.stat().st_size for path in zero_shot.HEADS_DIRECTORY.iterdir()) < 10_000_000


def test_model_written_posts_avoid_benchmark_targets(build):
    posts = build.load_model_written_posts(*(path.stem for path in RECIPE_DIRECTORY.glob("*.jsonl")))
    assert len(posts) > 4000
    assert not list(filter(BENCHMARK_TARGET_PATTERN.search, posts.targets))


def test_load_news_posts_maps_polarities_to_stances(build):
    path = write_news_file([(f"Polarity {polarity}.", "Ada Okoro", "Okoro", polarity) for polarity in (2, 4, 6)])
    posts = build.load_news_posts(path, row_count=3)
    assert dict(zip(posts.texts, posts.labels, strict=True)) == {"Polarity 6.": 0, "Polarity 2.": 1, "Polarity 4.": 2}


@pytest.mark.parametrize(
    ("sentence", "person", "mention"),
    [
        ("She spoke.", "Ada Okoro", "She"),
        ("It was the mayor.", "Ada Okoro", "the mayor"),
        ("The President spoke.", "Donald Trump", "The President"),
        ("Nunes rose to prominence.", "Nunes", "Nunes"),
    ],
)
def test_load_news_posts_drops_excluded_row(build, sentence, person, mention):
    path = write_news_file([(sentence, person, mention, 4), ("Hera spoke.", "Hera Lind", "Hera", 4)])
    assert build.load_news_posts(path, row_count=2).targets == ["Hera"]


@pytest.mark.parametrize("seed", range(3))
def test_fit_ridge_equals_scikit_learn_on_hypothesis_features(build, seed):
    generator = np.random.default_rng(seed)
    features = generator.normal(2, 3, (60, 8))
    labels = generator.permutation(np.repeat([0, 1, 2], [30, 20, 10]))
    sample_weights = generator.choice([0.0, 1.0, 2.0], 60)
    head = build.fit_ridge(features, labels, sample_weights, layer_count=2, l2=0.05)

    hypothesis_features = features[:, [2, 3, 6, 7]]
    scaled_features = hypothesis_features / (2 * hypothesis_features.std(0))
    class_totals = np.array([sample_weights[labels == label].sum() for label in labels])
    reference = Ridge(alpha=0.05).fit(scaled_features, np.eye(3)[labels], sample_weights / (3 * class_totals))
    outputs = (features - head["mean"]) @ head["slopes"] + head["bias"]
    np.testing.assert_allclose(outputs, reference.predict(scaled_features), atol=1e-4)


def test_build_writes_head_that_zero_shot_uses(build, small_recipe, monkeypatch):
    run_script(build, monkeypatch, "news.jsonl", "--role", "nli", "--language", "en")
    with_head = StanceModel.zero_shot().predict_proba(["I like them"], "Cats")
    shutil.rmtree("heads")
    without_head = StanceModel.zero_shot().predict_proba(["I like them"], "Cats")
    assert not np.allclose(with_head, without_head, atol=0.01)


def test_select_leaving_one_out_ignores_held_out_scores(validate):
    scores = np.array([[90, 50, 50], [10, 60, 60], [20, 65, 40]])
    assert validate.select_leaving_one_out(scores) == [1, 0, 0]


def test_validate_prints_row_per_set(validate, small_recipe, monkeypatch, capsys):
    rows = read_sample_rows("test")
    polar_rows = [row for row in rows if row["Stance"] != "NONE"]
    arguments = ["--macro-f1", write_rows("all.csv", rows), "--f-avg", write_rows("polar.csv", polar_rows)]
    run_script(validate, monkeypatch, "news.jsonl", "--layers", 1, 2, *arguments)
    cells = capsys.readouterr().out.splitlines()[-2].strip("| ").split(" | ")
    assert cells[:2] == ["polar", str(len(polar_rows))]
    assert cells[3].endswith("–")


def test_validation_set_rules_out_none_if_absent(validate):
    dataset = validate.ValidationSet("polar", "f_avg", np.empty((2, 0)), np.array([0, 1]))
    assert dataset.evaluate_outputs(np.array([[0.2, 0.1, 0.9], [0.1, 0.2, 0.9]])).trace() == 2


def test_validate_rejects_single_set(validate, monkeypatch, capsys):
    with pytest.raises(SystemExit):
        run_script(validate, monkeypatch, "news.jsonl", "--layers", 2, "--f-avg", "only.csv")
    assert "at least 2 files in total, got 1" in capsys.readouterr().err
