"""Generator of the fixtures of the current saved format: `python -m tests.format_fixtures`.

Run it only while that format is unreleased. The fixtures of a released format are never regenerated.
"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

from stancelab import StanceModel
from stancelab.cli import main
from stancelab.core.posts import Posts
from stancelab.inference.manifest import FORMAT_VERSION
from tests.fake_llm_server import FakeLlmServer
from tests.helpers import REPOSITORY_ROOT, SMOKE_OVERRIDES, read_sample_rows, write_rows

FIXTURES_DIRECTORY = REPOSITORY_ROOT / "tests" / "fixtures"
_TARGET = "Remote work"
_COMMON_OVERRIDES = [
    *SMOKE_OVERRIDES,
    "embeddings.width=4",
    "data=custom",
    "data.train=train.csv",
    "data.test=test.csv",
]
# Together they have every kind of model, a cascade, language profiles, folds and a dev set.
_OVERRIDES_BY_FIXTURE = {
    f"format-{FORMAT_VERSION}": [
        "model=ensemble",
        "model.members=[{model:tan,hidden:2},{model:svm,c:[1]},"
        "{model:finetuned,encoder:encoder,train_layers:1,lora_rank:1}]",
        "+model.second_opinion={model:frozen,encoder:encoder}",
        "trainer.precision=fp32",
        "cv.final=refit",
        "cv.compare_refit=true",
    ],
    f"format-{FORMAT_VERSION}-llm": [
        "model=ensemble",
        "model.members=[{model:llm,url:'URL',llm:tiny,examples:2},{model:entailment,encoder:encoder},majority]",
        "data.dev=test.csv",
    ],
}
FIXTURE_NAMES = list(_OVERRIDES_BY_FIXTURE)


def _select_rows(split, row_count):
    """Return rows about one target. Each text is truncated to four words, which keeps the vocabulary small."""
    rows = [row for row in read_sample_rows(split) if row["Target"].isascii()][:row_count]
    return [{**row, "Target": _TARGET, "Tweet": " ".join(row["Tweet"].split()[:4])} for row in rows]


def write_fixture(name, server_url):
    """Train a fixture's run into the subdirectory `name` of the working directory, and record its predictions."""
    shutil.copytree(FIXTURES_DIRECTORY / "format-2" / "model" / "3-frozen" / "encoder", "encoder", dirs_exist_ok=True)
    # An ensemble keeps all its members only from 100 rows on.
    write_rows("train.csv", _select_rows("train", 100))
    test_rows = _select_rows("test", 6)
    write_rows("test.csv", test_rows)
    overrides = [override.replace("URL", server_url) for override in _OVERRIDES_BY_FIXTURE[name]]
    assert main(["train", *_COMMON_OVERRIDES, *overrides, f"hydra.run.dir={name}"]) == 0
    Path(name, ".lock").unlink(missing_ok=True)

    model = StanceModel.load(name, url=server_url)
    posts = Posts.from_texts([row["Tweet"] for row in test_rows], [_TARGET] * len(test_rows))
    expected = {
        "texts": posts.texts,
        "targets": posts.targets,
        "probabilities": model.predict_proba(posts.texts, posts.targets).tolist(),
        "logits": [predictor.compute_logits(posts).tolist() for predictor in model.predictors],
    }
    Path(name, "expected.json").write_text(json.dumps(expected) + "\n", encoding="utf-8")


if __name__ == "__main__":
    with FakeLlmServer() as server, tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for fixture_name in FIXTURE_NAMES:
            write_fixture(fixture_name, server.url)
            shutil.rmtree(FIXTURES_DIRECTORY / fixture_name, ignore_errors=True)
            shutil.copytree(fixture_name, FIXTURES_DIRECTORY / fixture_name)
