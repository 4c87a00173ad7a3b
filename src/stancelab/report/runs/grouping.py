"""Grouping of runs: by data and metric into sections, then by settings into run groups."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from stancelab.core.labels import LabelSet
from stancelab.core.posts import normalize_target
from stancelab.datasets.target_splits import EVALUATION_TITLES
from stancelab.evaluation.metrics import METRIC_TITLES
from stancelab.experiment.fingerprint import flatten_settings, get_result_settings
from stancelab.experiment.run_directory import METRICS_FILE_NAME
from stancelab.report.citations import DatasetSource, get_dataset_source
from stancelab.report.runs.loading import Run
from stancelab.report.runs.resampling import get_resample_count, resample_scores
from stancelab.utils.console import log
from stancelab.utils.hashing import hash_json

# The flattened settings, version and input files that distinguish one run group from another.
RunSignature = dict[str, Any]
_Item = TypeVar("_Item")
_Key = TypeVar("_Key", bound=Hashable)

# In order of preference as a section's evaluation split.
SPLIT_DESCRIPTIONS = {"test": "the test set", "cv": "out-of-fold predictions", "dev": "the dev set"}
# The other `data` keys only select the rows, which all runs of a section share.
_SIGNATURE_DATA_KEYS = ("data.columns.group", "data.codebook")


def group_by(items: Iterable[_Item], get_key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    """Group items by key, in order of first occurrence."""
    items_by_key: dict[_Key, list[_Item]] = {}
    for item in items:
        items_by_key.setdefault(get_key(item), []).append(item)
    return items_by_key


def _is_signature_key(key: str, uses_embeddings: bool) -> bool:
    if key in _SIGNATURE_DATA_KEYS:
        return True
    config_group = key.partition(".")[0]
    if config_group == "embeddings":
        return uses_embeddings
    return config_group not in ("seed", "data")


def _build_settings_signature(run: Run, uses_embeddings: bool) -> RunSignature:
    signature: RunSignature = {}
    for key, value in get_result_settings(run.settings).items():
        if _is_signature_key(key, uses_embeddings):
            # A one-element list is displayed as the scalar that the user passed.
            signature[key] = value[0] if isinstance(value, list) and len(value) == 1 else value
    signature["version"] = run.version
    return signature


def _hash_input_files(run: Run) -> str:
    """Hash the embeddings, encoders and unlabelled posts that a run read.

    With `data.shots`, the unlabelled posts are excluded, because each sample of shots leaves different ones.
    """
    checksums = [member.embeddings_checksum or member.encoder_revision for member in run.metrics.members]
    return hash_json([checksums, run.shots is None and run.data.unlabelled_hash])[:6]


def _build_signatures(runs: Sequence[Run]) -> dict[Run, RunSignature]:
    """Return each run's signature.

    A model may drop members when it has few shots, so the input files are included only if they differ between runs
    with the same settings and shots.
    """
    uses_embeddings = any(member.embeddings_source for run in runs for member in run.metrics.members)
    signature_by_run = {run: _build_settings_signature(run, uses_embeddings) for run in runs}
    runs_by_settings = group_by(runs, lambda run: hash_json([signature_by_run[run], run.shots]))
    if any(len(set(map(_hash_input_files, matching_runs))) > 1 for matching_runs in runs_by_settings.values()):
        for run in runs:
            signature_by_run[run]["files"] = _hash_input_files(run)
    return signature_by_run


def find_differing_keys(signatures: Sequence[RunSignature]) -> list[str]:
    """Return the keys whose values differ between signatures."""
    differing_keys = []
    for key in dict.fromkeys(key for signature in signatures for key in signature):
        # Signatures from a stancelab version that never has this key are not compared on it.
        versions = {signature["version"] for signature in signatures if key in signature}
        values = {str(signature.get(key)) for signature in signatures if signature["version"] in versions}
        if len(values) > 1:
            differing_keys.append(key)
    return differing_keys


@dataclass(eq=False)
class RunGroup:
    """Runs that differ only in their seed. The report displays each group as one model."""

    # The name without the number of shots. The groups on one few-shot curve share it.
    base_name: str
    signature: RunSignature
    runs: list[Run]

    @property
    def first_run(self) -> Run:
        """The run with the lowest seed."""
        return self.runs[0]

    @property
    def name(self) -> str:
        """The display name, with the number of shots."""
        shots = self.first_run.shots
        if shots is None:
            return self.base_name
        shot_noun = "shot" if shots == 1 else "shots"
        return f"{self.base_name}, {shots} {shot_noun}"

    def has_scores(self, split: str) -> bool:
        """Return whether every run was scored on `split`."""
        return all(run.metrics.scores_by_split.get(split) for run in self.runs)

    def get_seed_scores(self, split: str, *key_path: str) -> np.ndarray:
        """Return each run's value at `key_path` in its nested scores. The default is the pooled score."""
        values = [run.get_scores(split) for run in self.runs]
        for key in key_path or [self.first_run.metric]:
            values = [scores[key] for scores in values]
        return np.array(values)

    def get_mean_score(self, split: str) -> float:
        """Return the pooled score on `split`, averaged over seeds."""
        return float(self.get_seed_scores(split).mean())


@dataclass
class Section:
    """Runs with the same metric on the same labelled rows, or on few-shot samples of those rows."""

    title: str
    runs: list[Run]
    groups: list[RunGroup] = field(default_factory=list)
    # The trials of each hyperparameter search, by the search's name.
    trials_by_search: dict[str, list[RunGroup]] = field(default_factory=dict)

    @cached_property
    def reference_run(self) -> Run:
        """The run with the most training rows, from which the section's data is described."""
        return max(self.runs, key=lambda run: run.count_rows("train"))

    @property
    def dataset_source(self) -> DatasetSource | None:
        """Return the citation and caveat of a built-in data set."""
        return get_dataset_source(self.reference_run.data.name, self.reference_run.version)

    @property
    def labels(self) -> LabelSet:
        """The label set of all runs."""
        return self.reference_run.labels

    @property
    def metric(self) -> str:
        """The metric of all runs."""
        return self.reference_run.metric

    @property
    def evaluation(self) -> str | None:
        """The `evaluation` protocol of all runs, if they have one."""
        return self.reference_run.evaluation

    @property
    def metric_title(self) -> str:
        """The metric's display name."""
        return METRIC_TITLES[self.metric]

    @cached_property
    def split(self) -> str:
        """The evaluation split: the first of "test", "cv" and "dev" on which some group was scored."""
        for split in SPLIT_DESCRIPTIONS:
            if any(group.has_scores(split) for group in self.groups):
                return split
        return "cv"

    @cached_property
    def ranked_groups(self) -> list[RunGroup]:
        """The groups that were scored on the evaluation split, in descending order of score."""
        scored_groups = [group for group in self.groups if group.has_scores(self.split)]
        return sorted(scored_groups, key=lambda group: -group.get_mean_score(self.split))

    @property
    def ranked_runs(self) -> list[Run]:
        """The runs of all ranked groups."""
        return [run for group in self.ranked_groups for run in group.runs]

    @cached_property
    def common_targets(self) -> list[str]:
        """The targets on which every ranked run was scored."""
        first_scores, *other_scores = (run.get_scores(self.split)["by_target"] for run in self.ranked_runs)
        return [target for target in first_scores if all(target in scores for scores in other_scores)]

    @property
    def resample_count(self) -> int:
        """The number of bootstrap resamples."""
        return get_resample_count(len(self.ranked_groups))

    @property
    def has_failed_rows(self) -> bool:
        """Whether some run's score excludes rows that got no prediction."""
        return any(run.metrics.scores_by_split[self.split].get("failed_rows") for run in self.ranked_runs)

    @cached_property
    def has_paired_rows(self) -> bool:
        """Whether all runs were scored on the same rows. Without a test set, each sample of shots has its own."""
        if self.has_failed_rows:
            return False
        return self.split == "test" or all(run.shots is None for run in self.ranked_runs)

    @cached_property
    def bootstrap_scores(self) -> dict[RunGroup, np.ndarray]:
        """Each ranked group's bootstrap scores. It is empty unless the rows are paired."""
        if not self.ranked_groups or not self.has_paired_rows:
            return {}
        scores = resample_scores([group.runs for group in self.ranked_groups], self.split)
        return dict(zip(self.ranked_groups, scores, strict=True))


def _get_confusion_matrices(run: Run) -> list[Any]:
    """Return the saved confusion matrix of each split, or None for a split that was not scored."""
    return [(run.metrics.scores_by_split.get(split) or {}).get("confusion") for split in SPLIT_DESCRIPTIONS]


def _deduplicate_by_seed(runs: list[Run]) -> list[Run]:
    """Return the newest run of each seed, because a copied or repeated run is not an independent sample."""
    newest_runs = []
    for _, duplicate_runs in sorted(group_by(runs, lambda run: run.seed).items()):
        newest_run = max(duplicate_runs, key=lambda run: (run.directory / METRICS_FILE_NAME).stat().st_mtime)
        newest_runs.append(newest_run)
        for run in duplicate_runs:
            if _get_confusion_matrices(run) != _get_confusion_matrices(newest_run):
                log.warning(
                    "%s is excluded: %s is newer, and has different scores for the same settings and seed.",
                    run.directory,
                    newest_run.directory,
                )
    return newest_runs


def _build_run_groups(name: str, runs: list[Run]) -> list[RunGroup]:
    """Group runs by signature and shots. Each group's name lists the settings that differ between the groups."""
    signature_by_run = _build_signatures(runs)
    runs_by_signature = group_by(runs, lambda run: hash_json(signature_by_run[run]))
    differing_keys = find_differing_keys(
        [signature_by_run[matching_runs[0]] for matching_runs in runs_by_signature.values()]
    )
    groups = []
    for matching_runs in runs_by_signature.values():
        signature = signature_by_run[matching_runs[0]]
        differing_settings = [
            f"{key.removeprefix('model.')}={signature[key]}" for key in differing_keys if key in signature
        ]
        base_name = f"{name} ({', '.join(differing_settings)})" if differing_settings else name
        for seed_runs in group_by(matching_runs, lambda run: run.shots).values():
            groups.append(RunGroup(base_name, signature, _deduplicate_by_seed(seed_runs)))
    return groups


def _build_section(title: str, runs: list[Run]) -> Section:
    """Group a section's runs. Untested runs of one name with several settings are the trials of a search."""
    section = Section(title, runs)
    for name, named_runs in sorted(group_by(runs, lambda run: run.name).items()):
        tested_runs = [run for run in named_runs if run.is_test_scored]
        untested_runs = [run for run in named_runs if not run.is_test_scored]
        standalone_runs = []
        for shots, trial_runs in group_by(untested_runs, lambda run: run.shots).items():
            trials = _build_run_groups(name, trial_runs)
            if len(trials) > 1 and all(run.validation_split for run in trial_runs):
                search_name = name if shots is None else f"{name}, {shots} shots"
                section.trials_by_search[search_name] = trials
            else:
                standalone_runs += trial_runs
        section.groups += _build_run_groups(name, tested_runs)
        section.groups += _build_run_groups(f"{name} (not tested)" if tested_runs else name, standalone_runs)
    return section


def _group_by_data_and_metric(runs: list[Run]) -> dict[tuple[str, str], list[Run]]:
    """Group runs by (data hash, metric). A few-shot run joins the runs on the full data that it sampled from."""
    full_hash_by_source = {run.data_source_hash: run.data.labelled_hash for run in runs if run.shots is None}

    def get_key(run: Run) -> tuple[str, str]:
        if run.shots is None:
            rows_hash = run.data.labelled_hash
        else:
            rows_hash = full_hash_by_source.get(run.data_source_hash, run.data_source_hash)
        if run.evaluation:
            train_targets = sorted(map(normalize_target, run.settings["data"]["train_targets"] or ()))
            rows_hash = hash_json([rows_hash, run.evaluation, train_targets, run.data.test_hash])
        return hash_json([rows_hash, run.labels.names]), run.metric

    return group_by(runs, get_key)


def _get_data_title(run: Run) -> str:
    title = run.data.name
    if title == "custom":
        title += f": {next(iter(run.data.checksum_by_file), 'no files')}"
    return f"{title}, {EVALUATION_TITLES[run.evaluation]}" if run.evaluation else title


def _format_data_settings(run: Run) -> dict[str, str]:
    """Return the `data` settings that are set and that select a section's rows, as text."""
    text_by_key = {}
    for key, value in flatten_settings(run.settings["data"]).items():
        if value and key not in ("name", "shots") and f"data.{key}" not in _SIGNATURE_DATA_KEYS:
            text_by_key[key] = " + ".join(map(str, value)) if isinstance(value, list) else str(value)
    return text_by_key


def _make_unique_data_titles(run_by_data_hash: dict[str, Run]) -> dict[str, str]:
    """Return a title for each data hash. Equal titles get the settings that differ or, failing that, the hash."""
    title_by_hash = {}
    for title, data_hashes in group_by(run_by_data_hash, lambda key: _get_data_title(run_by_data_hash[key])).items():
        all_settings = [_format_data_settings(run_by_data_hash[data_hash]) for data_hash in data_hashes]
        for data_hash, settings in zip(data_hashes, all_settings, strict=True):
            differences = [
                f"{key}={text}"
                for key, text in settings.items()
                if any(other.get(key) != text for other in all_settings)
            ]
            title_by_hash[data_hash] = ", ".join([title, *differences])
    title_counts = Counter(title_by_hash.values())
    return {
        data_hash: title if title_counts[title] == 1 else f"{title} [{data_hash[:6]}]"
        for data_hash, title in title_by_hash.items()
    }


def build_sections(runs: list[Run]) -> list[Section]:
    """Group runs into sections with distinct titles, in descending order of run count."""
    runs_by_key = _group_by_data_and_metric(runs)
    title_by_hash = _make_unique_data_titles({key[0]: data_runs[0] for key, data_runs in runs_by_key.items()})
    metric_counts = Counter(data_hash for data_hash, _ in runs_by_key)
    sections = []
    for (data_hash, metric), section_runs in runs_by_key.items():
        title = title_by_hash[data_hash]
        if metric_counts[data_hash] > 1:
            title += f", {METRIC_TITLES[metric]}"
        sections.append(_build_section(title, section_runs))
    return sorted(sections, key=lambda section: (-len(section.runs), section.title))
