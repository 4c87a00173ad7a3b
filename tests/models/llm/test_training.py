"""`model=llm` in cross-validation, in an ensemble and as a teacher."""

from collections import Counter

import pytest

from stancelab import StanceModel
from tests.fake_llm_server import (
    respond_by_keyword,
)
from tests.helpers import read_metrics, write_rows
from tests.models.llm.llm_helpers import (
    STANCES,
    TEXTS,
    make_labelled_rows,
    prepare_train_arguments,
    remove_arguments_with_prefix,
)


def test_calibration_raises_confidence_of_accurate_model(server, cli):
    write_rows("test.csv", make_labelled_rows(6, seed=1))
    cli(*prepare_train_arguments(server, "logger=none", "data.test=test.csv"))
    assert read_metrics("run")["cv"]["accuracy"] == read_metrics("run")["test"]["accuracy"] == 100
    assert len(server.requests) == 18 + 6
    assert StanceModel.load("run", url=server.url).predict_proba(TEXTS[0], "cats")[0, 0] > 0.82


def test_calibration_lowers_confidence_of_inaccurate_model(server, cli):
    rows = make_labelled_rows(36)
    for row in rows[1::2]:
        row["stance"] = "NONE"
    server.respond = lambda request: respond_by_keyword(request, logprobs=False)
    cli(*prepare_train_arguments(server, "logger=none", rows=rows))
    assert read_metrics("run")["cv"]["accuracy"] == pytest.approx(100 * 2 / 3, abs=0.01)
    assert 0.6 < StanceModel.load("run", url=server.url).predict_proba(TEXTS[0], "cats")[0, 0] < 0.85


def test_train_without_training_rows_scores_zero_shot(server, cli):
    arguments = remove_arguments_with_prefix(prepare_train_arguments(server, "logger=none"), "data.train")
    cli(*arguments, "data.test=train.csv", "model.examples=3")
    assert read_metrics("run")["test"]["accuracy"] == 100
    assert not any(request.examples for request in server.requests)


def test_examples_are_balanced_training_rows_of_same_target(server, cli):
    train_rows = make_labelled_rows(36)
    test_rows = make_labelled_rows(6, seed=1)
    write_rows("test.csv", test_rows)
    cli(*prepare_train_arguments(server, "logger=none", "data.test=test.csv", "model.examples=3", rows=train_rows))
    row_by_text = {row["text"]: row for row in train_rows + test_rows}
    assert sorted(server.posts) == sorted(row_by_text)
    for request in server.requests:
        assert sorted(answer for _, _, answer in request.examples) == sorted(STANCES)
        for target, text, answer in request.examples:
            assert {"text": text, "target": target, "stance": answer} in train_rows
            assert target == row_by_text[request.post]["target"]
            assert text != request.post


def test_examples_exclude_validation_fold(server, cli):
    rows = make_labelled_rows()
    cli(*prepare_train_arguments(server, "logger=none", "model.examples=50", rows=rows))
    posts_by_example_set = {}
    for request in server.requests:
        example_texts = frozenset(text for _, text, _ in request.examples)
        posts_by_example_set.setdefault(example_texts, set()).add(request.post)
    assert len(posts_by_example_set) == 3
    for example_texts, validation_texts in posts_by_example_set.items():
        assert example_texts == {row["text"] for row in rows} - validation_texts


def test_examples_exclude_dev_rows(server, cli):
    write_rows("dev.csv", make_labelled_rows(9, seed=1))
    cli(*prepare_train_arguments(server, "logger=none", "data.dev=dev.csv", "model.examples=50"))
    StanceModel.load("run", url=server.url).predict(TEXTS, "birds")
    assert len(server.requests) == 9 + 3
    train_text_counts = Counter(row["text"] for row in make_labelled_rows())
    for request in server.requests:
        assert Counter(text for _, text, _ in request.examples) == train_text_counts


def test_ensemble_accepts_llm_member(server, cli):
    arguments = remove_arguments_with_prefix(
        prepare_train_arguments(server, "logger=none", rows=make_labelled_rows(102)), "model"
    )
    members_override = f"model.members=[svm,{{model:llm,url:{server.url},llm:tiny}}]"
    cli(*arguments, "model=ensemble", members_override, "trainer.workers=1")
    assert [member["kind"] for member in read_metrics("run")["members"]] == ["svm", "llm"]
    assert read_metrics("run")["cv"]["accuracy"] == 100
    assert StanceModel.load("run", url=server.url).predict(TEXTS, "cats") == STANCES
    assert len(server.requests) == 102 + 3


@pytest.mark.parametrize(("train_overrides", "labelled_count"), [([], 0), (["data.train=train.csv"], 9)])
def test_distilled_student_needs_no_server(server, cli, train_overrides, labelled_count):
    write_rows("train.csv", make_labelled_rows(9, seed=1, targets=["cats"]))
    write_rows("posts.csv", [{"text": row["text"], "target": "cats"} for row in make_labelled_rows(60)])
    teacher_override = f"model.teacher={{model:llm,url:{server.url},llm:tiny}}"
    student_overrides = [
        "model=nbow",
        "experiment=student",
        "embeddings=random",
        "embeddings.width=32",
        "model.lr=0.02",
    ]
    data_overrides = ["data=custom", "data.unlabelled=posts.csv", *train_overrides]
    run_overrides = ["cv.folds=2", "trainer.workers=1", "logger=none", "hydra.run.dir=run"]
    cli("train", *student_overrides, teacher_override, *data_overrides, *run_overrides)
    assert StanceModel.load("run").predict(TEXTS, "cats") == STANCES
    assert len(server.requests) == 60 + labelled_count
