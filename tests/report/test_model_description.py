"""The descriptions of models in methods sections."""

import re

import pytest

from stancelab import StanceModel
from stancelab.core.registry import MODEL_KINDS
from stancelab.report.citations import get_dataset_source
from stancelab.report.model_description import describe_member, describe_model, find_references, summarize_member
from tests.helpers import REPOSITORY_ROOT, read_metrics

MEMBER_KINDS = sorted(set(MODEL_KINDS) - {"ensemble"})


def test_describe_model_uses_the_saved_provenance(tan_run_directory):
    description = describe_model(StanceModel.load(tan_run_directory))
    assert "(TAN; Du et al., 2017) over random word vectors" in description
    assert f"320 labelled posts and scored {read_metrics(tan_run_directory)['cv']['f_avg']:.1f}" in description
    assert "2-fold" in description
    assert list(find_references(description)) == ["Du et al., 2017"]


def test_describe_model_supports_format_1():
    model = StanceModel.load(REPOSITORY_ROOT / "tests" / "fixtures" / "format-1")
    assert describe_model(model).startswith("The model was a neural net over word vectors.")


@pytest.mark.parametrize("kind", MEMBER_KINDS)
def test_summarize_member_is_short_for_every_kind(kind):
    assert 10 < len(summarize_member({"kind": kind})) < 60


@pytest.mark.parametrize("kind", MEMBER_KINDS)
def test_describe_member_has_a_reference_for_every_citation(kind):
    description = describe_member({"kind": kind})
    assert len(find_references(description)) == len(re.findall(r", \d{4}\)", description))


@pytest.mark.parametrize("dataset_name", ["vast", "cstance (changed)"])
def test_dataset_source_has_a_caveat_only_for_versions_with_partial_training_files(dataset_name):
    assert "training file" in get_dataset_source(dataset_name, "0.3.0").caveat
    assert get_dataset_source(dataset_name, "0.4.0").caveat == ""
