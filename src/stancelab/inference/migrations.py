"""Converts the JSON of models and runs in older formats to the current format, as it is read.

A migration describes its own format, so it uses stored keys and no schema. What an old model computes differently is
selected at prediction time, by its encoder's preprocessing version.
"""

from itertools import chain
from typing import Any

import numpy as np

from stancelab.core.labels import STANCES
from stancelab.evaluation.metrics import METRIC_TITLES, compute_metric

Json = dict[str, Any]

_FORMAT_1_SCORE_KEYS = ("cv", "test", "test_refit", "majority", "majority_cv")
# Format 1 spelled two of NLPCC's targets as the test file does, and accepted the training file's spellings too.
_FORMAT_1_TARGET_ALIASES = {"IphoneSE": "iPhone SE", "俄罗斯在叙利亚的反恐行动": "俄罗斯叙利亚反恐行动"}


def migrate_manifest(manifest: Json) -> Json:
    """Return the content of a model.json in the current format."""
    if manifest["format_version"] <= 1:
        manifest = _migrate_manifest_from_format_1(manifest)
    if manifest["format_version"] <= 2:
        manifest = _migrate_manifest_from_format_2(manifest)
    return manifest


def _migrate_manifest_from_format_1(manifest: Json) -> Json:
    for predictor in manifest["parts"]:
        if predictor["kind"] == "ngrams":
            predictor["kind"] = "svm"
        if "encoder" in predictor["shared"]:
            predictor["shared"] |= {
                "reading": {"recipe": 1, "precision": "bf16"},
                "zero_shot": predictor["kind"] == "entailment",
                "layers": None,
                "verdict": None,
            }
    return manifest | {
        "trained_targets": manifest["targets"] or [],
        "labels": {"names": STANCES.names, "definitions": {}, "descriptions": {}},
        "layout": {},
        "provenance": {},
        "aliases": _FORMAT_1_TARGET_ALIASES,
    }


def _migrate_manifest_from_format_2(manifest: Json) -> Json:
    for predictor in manifest["parts"]:
        if predictor["kind"] == "llm":
            predictor["shared"]["temperature"] = 0.0
    # Without a language profile, a model predicts every post.
    return manifest | {"language_profiles": {}}


def migrate_run_metrics(metrics: Json, settings: Json) -> Json:
    """Return the content of a metrics.json in the current format. `settings` is from the same run's config.json."""
    if metrics["format_version"] > 1:
        return metrics
    # Format 1 had the three stances, F_avg and no dev set. Its stored scores are not recomputed.
    for scores in filter(None, map(metrics.get, _FORMAT_1_SCORE_KEYS)):
        for metric in METRIC_TITLES:
            scores.setdefault(metric, float(compute_metric(metric, np.array(scores["confusion"]), STANCES)))
    member_configs = _list_format_1_members(settings["model"])
    # A run with no training rows recorded no member. It predicted with its first entailment member only.
    zero_shot_members = [{"name": member["name"]} for member in member_configs if member["kind"] == "entailment"]
    members = metrics["members"] or zero_shot_members[:1]
    for member in members:
        member_config = next(config for config in member_configs if config["name"] == member["name"])
        member["kind"] = member_config["kind"]
        member["has_attention"] = member_config.get("net") == "tan"
        member["score_by_checkpoint"] = member.pop("f_avg_by_checkpoint", [])
    data = {"shots": None, "test_identity": metrics["data"]["identity"], **metrics["data"]}
    return metrics | {"metric": "f_avg", "labels": list(STANCES.names), "dev": None, "data": data, "members": members}


def _list_format_1_members(model: Json) -> list[Json]:
    """Return the settings of `model`, or of every member of an ensemble, with nested ensembles flattened."""
    if "members" not in model:
        return [model]
    members = model["members"]
    member_lists = members.values() if isinstance(members, dict) else [members]
    leaf_members = []
    for member in chain.from_iterable(member_lists):
        leaf_members += _list_format_1_members(member)
    return leaf_members
