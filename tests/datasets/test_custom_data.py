"""A user's files, from training to scoring: column roles, labels, coders and splits."""

import json
import logging
import re
import shlex
from pathlib import Path

import pandas as pd
import pytest

import stancelab
from stancelab.cli import main
from stancelab.datasets.loading import load_corpus
from stancelab.datasets.settings import DataSettings
from tests.helpers import read_metrics, read_rows, read_sample_columns, write_rows

VERB_BY_STANCE = {"FAVOR": "love", "AGAINST": "hate", "NONE": "saw"}
LOCATIONS = [
    *("by the river", "in town", "at school", "up north", "near us"),
    *("out west", "at work", "on Elm", "here", "now"),
]
ROWS = [
    {"Target": "Lanes", "Text": f"I {verb} them {location}", "Stance": stance}
    for location in LOCATIONS
    for stance, verb in VERB_BY_STANCE.items()
]
# Both Post and Reply are aliases of the text column.
REPLY_ROWS = [
    {"Post": "The same news", "Reply": row["Text"], "Target": "Lanes", "Stance": row["Stance"]} for row in ROWS
]
# The column named "target" contains the labels, as in scikit-learn's data sets.
BINARY_ROWS = [{"text": row["Text"], "target": int(row["Stance"] == "FAVOR")} for row in ROWS]
BINARY_OVERRIDES = ["data.columns.label=target", "data.labels={1:FAVOR,0:AGAINST}"]
TWO_TARGET_ROWS = ROWS[:21] + [row | {"Target": "Trams"} for row in ROWS[21:]]
VOTES_BY_POST = [["FAVOR", "FAVOR", "NONE"], ["con", "AGAINST", "AGAINST"], ["FAVOR", "NONE", ""], ["", "", ""]]
TEXTS_TO_EXPLAIN = ["We love them", "I hate them, love", "love", ""]
FAST_SETTINGS = {"trainer.workers": 1, "cv.folds": 2}
TRAIN_ARGV = ["train", "data=custom", "logger=none", *(f"{key}={value}" for key, value in FAST_SETTINGS.items())]


@pytest.fixture
def run_train(cli):
    """Return a function that trains into the directory `run`, on `rows` or on the files that `overrides` name."""

    def train_on_rows(rows, *overrides, model="majority", expect_success=True):
        data_overrides = [f"data.train={write_rows('train.csv', rows)}"] if rows else []
        return cli(
            *TRAIN_ARGV,
            *data_overrides,
            f"model={model}",
            "hydra.run.dir=run",
            *overrides,
            expect_success=expect_success,
        )

    return train_on_rows


@pytest.fixture(scope="module")
def reply_run_directory(tmp_path_factory):
    """The run of an SVM that was trained on the Reply column of `REPLY_ROWS`."""
    directory = tmp_path_factory.mktemp("replies")
    train_path = write_rows(directory / "train.csv", REPLY_ROWS)
    overrides = [f"data.train={train_path}", "data.columns.text=Reply", f"hydra.run.dir={directory / 'run'}"]
    assert main([*TRAIN_ARGV, "model=svm", *overrides]) == 0
    return directory / "run"


def read_label_counts(split="train"):
    return read_metrics("run")["data"]["counts"][split]


def load_corpus_with_settings(**settings):
    return load_corpus(DataSettings(**settings))


def extract_suggested_option(message, option_name, match_index=0):
    """Return an option in an error `message` as a shell would pass it, if the user pasted it."""
    return shlex.split(re.findall(rf"{option_name}='.*?'(?= |\.\s)", message)[match_index])[0]


def test_train_logs_the_text_column(run_train):
    assert "text from 'Reply'" in run_train(REPLY_ROWS, "data.columns.text=Reply").err


def test_predict_command_uses_the_training_text_column(cli, reply_run_directory):
    result = cli("predict", reply_run_directory, write_rows("in.csv", REPLY_ROWS))
    assert "text from 'Reply'" in result.err
    assert [row["predicted_stance"] for row in result.parse_rows()] == [row["Stance"] for row in REPLY_ROWS]


def test_predict_method_uses_the_training_text_column(reply_run_directory):
    model = stancelab.StanceModel.load(reply_run_directory)
    assert model.predict(pd.DataFrame(REPLY_ROWS)) == [row["Stance"] for row in REPLY_ROWS]


def test_predict_without_the_training_text_column_names_it(cli, reply_run_directory):
    path = write_rows("in.csv", [{"Post": "news"}])
    assert "used the column 'Reply'" in cli("predict", reply_run_directory, path, expect_success=False).err


def test_text_column_option_overrides_the_training_text_column(cli, reply_run_directory):
    path = write_rows("in.csv", REPLY_ROWS)
    assert "text from 'Post'" in cli("predict", reply_run_directory, path, "--text-column", "Post").err


def test_label_column_is_not_detected_as_the_target_column(run_train):
    assert "no target column" in run_train(BINARY_ROWS, *BINARY_OVERRIDES, expect_success=False).err


def test_column_with_two_explicit_roles_is_rejected(run_train):
    assert (
        "cannot be both"
        in run_train(BINARY_ROWS, *BINARY_OVERRIDES, "data.columns.target=target", expect_success=False).err
    )


def test_label_column_named_target_is_usable_with_an_explicit_target(cli, run_train):
    run_train(BINARY_ROWS, *BINARY_OVERRIDES, "data.target=Lanes")
    assert read_label_counts() == {"Lanes": [10, 20, 0]}
    assert len(cli("predict", "run", "train.csv").parse_rows()) == 30


def load_targets(column_name, values):
    """Return the training targets for `data.target=Lanes`, if the column `column_name` alternates two `values`."""
    rows = [
        {column_name: values[index % 2], "Text": row["Text"], "Stance": row["Stance"]} for index, row in enumerate(ROWS)
    ]
    return set(load_corpus_with_settings(train=write_rows("train.csv", rows), target="Lanes").train.targets)


@pytest.mark.parametrize("column_name", ["Target", "Topic"])
def test_explicit_target_overrides_a_column_of_unrelated_values(column_name):
    assert load_targets(column_name, ["local", "transport"]) == {"Lanes"}


@pytest.mark.parametrize("column_name", ["Target", "Topic"])
def test_explicit_target_fills_blank_cells(column_name):
    assert load_targets(column_name, ["lanes", ""]) == {"lanes"}


@pytest.mark.parametrize("column_name", ["Target", "Topic"])
def test_explicit_target_among_other_targets_is_rejected(column_name):
    with pytest.raises(stancelab.StanceError, match="other targets than 'Lanes'"):
        load_targets(column_name, ["Lanes", "Trams"])


@pytest.mark.parametrize(
    ("column_names", "role"), [(["post", "text", "target"], "text"), (["question", "topic", "text"], "target")]
)
def test_two_candidate_columns_are_ambiguous(run_train, column_names, role):
    stderr = run_train([dict.fromkeys(column_names, "words") | {"label": "FAVOR"}], expect_success=False).err
    assert f"{column_names[0]!r}, {column_names[1]!r} could each be the {role}" in stderr


def test_column_numbers_apply_to_subsequent_files():
    for name, rows in (("train.csv", ROWS[:21]), ("test.csv", ROWS[21:])):
        Path(name).write_text(
            "".join(f"{row_id},{row['Text']},{row['Stance']}\n" for row_id, row in enumerate(rows, 2))
        )
    corpus = load_corpus_with_settings(
        train="train.csv", test="test.csv", target="Lanes", columns={"text": 2, "label": 3}
    )
    assert corpus.train.texts + corpus.test.texts == [row["Text"] for row in ROWS]
    assert corpus.test.labels.tolist() == [0, 1, 2] * 3


UNKNOWN_VALUE_BY_STANCE = {"FAVOR": "Yes, and I'd say so to anyone", "AGAINST": "0=no", "NONE": "c"}
UNKNOWN_LABEL_ROWS = [row | {"Stance": UNKNOWN_VALUE_BY_STANCE[row["Stance"]]} for row in ROWS]


@pytest.fixture
def unknown_labels_message():
    with pytest.raises(stancelab.StanceError) as error_info:
        load_corpus_with_settings(train=write_rows("train.csv", UNKNOWN_LABEL_ROWS))
    return f"{error_info.value}\n"


def test_unknown_labels_error_suggests_a_valid_mapping(run_train):
    stderr = run_train(UNKNOWN_LABEL_ROWS, expect_success=False).err
    mapping_override = extract_suggested_option(stderr, "data.labels")
    for stance in ("AGAINST", "FAVOR", "NONE"):
        mapping_override = mapping_override.replace("STANCE", stance, 1)
    run_train(UNKNOWN_LABEL_ROWS, mapping_override)
    assert (
        read_metrics("run")["data"]["identity"]
        == load_corpus_with_settings(train=write_rows("clean.csv", ROWS)).compute_hash()
    )


def test_unknown_labels_error_suggests_a_valid_list_for_train(run_train, unknown_labels_message):
    run_train(UNKNOWN_LABEL_ROWS, extract_suggested_option(unknown_labels_message, "data.labels", match_index=1))
    assert set(read_metrics("run")["labels"]) == set(UNKNOWN_VALUE_BY_STANCE.values())


def test_unknown_labels_error_suggests_a_valid_list_for_score(cli, unknown_labels_message):
    labels_option = extract_suggested_option(unknown_labels_message, "--labels", match_index=1)
    assert json.loads(cli("score", "train.csv", "train.csv", "--json", labels_option).out)["accuracy"] == 100


def build_column_per_coder_records(post_id, votes):
    return [{"text": f"post {post_id}", **dict(zip("abc", votes, strict=True))}]


def build_row_per_coder_records(post_id, votes):
    return [{"text": f"post {post_id}", "annotator": coder, "label": vote} for coder, vote in enumerate(votes)]


def build_doccano_records(post_id, votes):
    return [{"id": post_id, "text": f"post {post_id}", "label": [vote for vote in votes if vote], "Comments": []}]


def build_label_studio_records(post_id, votes):
    annotations = [
        {"result": [{"from_name": "stance", "value": {"choices": [vote]}}] if vote else []} for vote in votes
    ]
    return [{"id": post_id, "data": {"text": f"post {post_id}"}, "annotations": annotations}]


@pytest.mark.parametrize(
    ("build_records", "columns"),
    [
        (build_column_per_coder_records, {"label": list("abc")}),
        (build_row_per_coder_records, {}),
        (build_doccano_records, {}),
        (build_label_studio_records, {}),
    ],
)
def test_several_coders_give_their_majority_label(build_records, columns):
    records = []
    for post_id, votes in enumerate(VOTES_BY_POST):
        records += build_records(post_id, votes)
    Path("in.json").write_text(json.dumps(records))
    corpus = load_corpus_with_settings(train="in.json", target="Lanes", columns=columns)
    assert corpus.train.labels.tolist() == [0, 1]
    assert corpus.unlabelled.texts == ["post 2", "post 3"]
    assert corpus.row_counts["conflicts between coders, settled by majority"] == 1
    assert corpus.row_counts["conflicts between coders that are ties, left unlabelled"] == 1


def test_numbered_label_columns_error_suggests_a_majority_vote(run_train):
    rows = [{"target": "Lanes", "text": "post", "label_1": "FAVOR", "label_2": "NONE"}]
    assert "label_1,label_2, for a majority vote" in run_train(rows, expect_success=False).err


@pytest.mark.parametrize("override", ["data.labels=[Praise,Blame,Report,no idea]", "data.codebook=codebook.yaml"])
def test_custom_labels_are_kept_from_training_to_scoring(cli, run_train, override):
    label_by_verb = {"love": "Praise", "hate": "Blame", "saw": "Report", "query": "no idea"}
    labels = list(label_by_verb.values())
    Path("codebook.yaml").write_text("".join(f"{label}: The author does this.\n" for label in labels))
    rows = []
    for location in LOCATIONS:
        for verb, label in label_by_verb.items():
            rows.append({"Target": "Lanes", "Text": f"I {verb} them {location}", "Label": label.upper()})
    run_train(rows[:32], override, model="svm")
    cli("predict", "run", write_rows("gold.csv", rows[32:]), "-o", "out.csv")
    output_rows = read_rows("out.csv", ",")
    assert list(output_rows[0])[3:] == ["predicted_stance", "p_praise", "p_blame", "p_report", "p_no idea"]
    assert [row["predicted_stance"] for row in output_rows] == labels * 2
    scores = json.loads(cli("score", "gold.csv", "out.csv", "--json").out)
    assert scores["labels"] == labels
    assert scores["macro_f1"] == 100
    restricted_rows = cli("predict", "run", "gold.csv", "--labels", "praise,blame").parse_rows()
    assert {row["predicted_stance"] for row in restricted_rows} == {"Praise", "Blame"}


@pytest.mark.parametrize("pattern", ["[a.csv,b.csv]", "*.csv", "[a.csv,?.csv]"])
def test_training_pattern_reads_each_file_once_without_the_test_file(run_train, pattern):
    for name, rows in (("a.csv", ROWS[:9]), ("b.csv", ROWS[9:21]), ("test.csv", ROWS[21:])):
        write_rows(name, rows)
    run_train(None, f"data.train={pattern}", "data.test=test.csv")
    assert read_label_counts() == {"Lanes": [7, 7, 7]}


def test_training_pattern_without_a_match_is_rejected(run_train):
    assert "does not exist" in run_train(None, "data.train=none-*.csv", expect_success=False).err


def test_user_file_replaces_a_bundled_split(cli):
    write_rows("test.csv", [{"Words": row["Text"], "Stance": row["Stance"]} for row in ROWS])
    overrides = ["+data.test=test.csv", "+data.columns.text=Words", "+data.target=Remote work", "cv.folds=2"]
    cli("train", "data=sample", *overrides, "model=majority", "logger=none", "hydra.run.dir=run")
    assert read_label_counts("test") == {"Remote work": [10, 10, 10]}
    assert len(read_label_counts()) == 4


def test_dev_set_is_scored_but_not_trained_on(cli, run_train):
    write_rows("dev.csv", [*ROWS[21:], ROWS[0]])
    stderr = run_train(ROWS[:21], "data.dev=dev.csv", model="svm").err
    metrics = read_metrics("run")
    assert metrics["cv"] is None
    assert metrics["dev"]["rows"] == 10
    assert metrics["dev"]["f_avg"] == 100
    assert "1 dev rows whose text or a near copy also occurs in training" in stderr
    assert [row["in_training"] for row in cli("predict", "run", "dev.csv").parse_rows()] == ["no"] * 9 + ["yes"]


def test_group_column_keeps_a_group_in_one_fold(run_train):
    # The author determines the label, so accuracy is high only if an author's rows are split across folds.
    authors = ["ada", "bruno", "chen", "dora", "emil", "fritz", "gus", "hilde", "ivo", "jo", "kemal", "lux"]
    rows = []
    for author, stance in zip(authors, list(VERB_BY_STANCE) * 4, strict=True):
        rows += [
            {"Target": "Lanes", "Text": f"{author} {index}", "Author": author, "Stance": stance} for index in range(6)
        ]
    run_train(rows, "hydra.run.dir=ungrouped", model="svm")
    run_train(rows, "data.columns.group=Author", model="svm")
    assert read_metrics("ungrouped")["cv"]["accuracy"] > 80
    assert read_metrics("run")["cv"]["accuracy"] < 60


def load_few_shot_corpus(shots, seed=0):
    return load_corpus(DataSettings(name="sample", shots=shots), seed=seed)


def test_shots_leave_the_other_rows_unlabelled():
    corpus = load_few_shot_corpus(5)
    assert [sum(label_counts) for label_counts in corpus.count_labels()["train"].values()] == [5] * 4
    assert len(corpus.unlabelled) == 300
    assert set(corpus.unlabelled.labels) == {-1}


def test_shots_with_one_seed_are_nested():
    assert set(load_few_shot_corpus(5).train.texts) < set(load_few_shot_corpus(9).train.texts)


def test_shots_differ_by_seed():
    assert set(load_few_shot_corpus(5, seed=0).train.texts) != set(load_few_shot_corpus(5, seed=1).train.texts)


def test_shots_setting_limits_the_cross_validation_rows(run_train):
    run_train(ROWS, "data.shots=12")
    assert read_metrics("run")["cv"]["rows"] == 12


@pytest.fixture(params=[[], ["data.test=train.csv", "data.train_targets=Lanes"]], ids=["no test file", "test file"])
def split_overrides(request):
    return request.param


def test_unknown_test_target_error_lists_the_targets(run_train, split_overrides):
    assert (
        "'Lanes', 'Trams'"
        in run_train(TWO_TARGET_ROWS, *split_overrides, "data.test_targets=Buses", expect_success=False).err
    )


def test_held_out_target_requires_unseen_targets(run_train, split_overrides):
    result = run_train(TWO_TARGET_ROWS, *split_overrides, "data.test_targets=trams", model="svm", expect_success=False)
    assert "cv.unseen_targets=true" in result.err


def test_held_out_target_is_the_test_set(run_train, split_overrides):
    run_train(TWO_TARGET_ROWS, *split_overrides, "data.test_targets=trams", "cv.unseen_targets=true", model="svm")
    assert read_label_counts() == {"Lanes": [7, 7, 7]}
    assert read_label_counts("test") == {"Trams": [3, 3, 3]}
    assert read_metrics("run")["test"]["f_avg"] == 100


@pytest.mark.slow
def test_python_train_accepts_the_tables_of_every_library():
    import datasets
    import polars
    import pyarrow

    columns = {name: values[::5] for name, values in read_sample_columns().items()}
    class_label_dataset = datasets.Dataset.from_dict(columns).class_encode_column("Stance")
    expected_metrics = stancelab.train(columns, model="majority", settings=FAST_SETTINGS).metrics
    assert expected_metrics["cv"]["rows"] == 64
    for table in (pd.DataFrame(columns), polars.DataFrame(columns), pyarrow.table(columns), class_label_dataset):
        assert stancelab.train(table, model="majority", settings=FAST_SETTINGS).metrics == expected_metrics


def test_python_train_warns_if_pandas_parsed_none_as_missing(caplog, monkeypatch):
    logger = logging.getLogger("stancelab")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    frame = pd.read_csv(write_rows("in.csv", [row | {"Stance": row["Stance"].title()} for row in ROWS]))
    with caplog.at_level(logging.WARNING, logger.name):
        stancelab.train(frame, model="majority", settings=FAST_SETTINGS)
    assert "10 training rows without a label" in caplog.text
    assert "keep_default_na=False" in caplog.text


def test_explain_without_attention_scores_each_word_by_occlusion(reply_run_directory):
    model = stancelab.StanceModel.load(reply_run_directory)
    score_by_word = dict(model.explain("We love them"))
    assert list(score_by_word) == ["We", "love", "them"]
    assert max(score_by_word, key=score_by_word.get) == "love"
    assert [len(word_scores) for word_scores in model.explain(TEXTS_TO_EXPLAIN)] == [3, 4, 1, 0]


def test_explain_by_attention_rejects_a_model_without_attention(reply_run_directory):
    with pytest.raises(stancelab.StanceError, match="no attention"):
        stancelab.StanceModel.load(reply_run_directory).explain(TEXTS_TO_EXPLAIN, by="attention")


@pytest.fixture
def explained_rows(cli, reply_run_directory):
    path = write_rows("in.csv", [{"index": index, "text": text} for index, text in enumerate(TEXTS_TO_EXPLAIN)])
    return cli("predict", reply_run_directory, path, "--explain", "--confidence").parse_rows()


def test_explain_option_lists_the_most_influential_word_first(explained_rows):
    favor_row, against_row, one_word_row, empty_row = explained_rows
    assert favor_row["words_for"].split(" | ")[0] == "love"
    assert against_row["words_for"].split(" | ")[0] == "hate"
    assert against_row["words_against"].split(" | ")[0] == "love"
    assert one_word_row["words_for"] == "love"
    assert empty_row["words_for"] == ""


def test_confidence_option_gives_the_highest_probability(explained_rows):
    favor_row, against_row, _, empty_row = explained_rows
    assert favor_row["confidence"] == favor_row["p_favor"]
    assert against_row["confidence"] == max(against_row[f"p_{stance.lower()}"] for stance in VERB_BY_STANCE)
    assert empty_row["confidence"] == ""
