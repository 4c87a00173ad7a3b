"""A section's methods paragraphs, generated from its runs' records."""

from collections.abc import Callable
from dataclasses import replace

from stancelab.core.references import Reference
from stancelab.report.export import ReportBlock, escape_latex, escape_markdown
from stancelab.report.model_description import (
    describe_checkpoint_name,
    describe_members,
    find_references,
    join_with_conjunction,
    pluralize,
)
from stancelab.report.runs.grouping import SPLIT_DESCRIPTIONS, RunGroup, Section, group_by
from stancelab.report.runs.loading import Run
from stancelab.report.runs.training_description import describe_training

_MAX_LISTED_LABELS = 12
_SPLIT_ADJECTIVES = {"train": "training", "dev": "dev", "test": "test"}
# By the value of `cv.final`.
_FINAL_MODEL_SENTENCES = {
    "folds": " The final model averaged the folds' models.",
    "refit": " The final model was refitted on all training rows.",
}
_PROTOCOL_SENTENCES = {
    "leave_one_target_out": "The evaluation was leave-one-target-out: each target was scored by a model that was "
    "trained, tuned and calibrated without it.",
    "cross_target": "The evaluation was cross-target: a model was trained, tuned and calibrated on each single target, "
    "and scored on every other target.",
}


def _format_labels(label_names: list[str]) -> str:
    if len(label_names) > _MAX_LISTED_LABELS:
        return f"{len(label_names)} labels"
    return join_with_conjunction(label_names)


def describe_metric(section: Section) -> str:
    """Return a sentence that defines the section's metric."""
    polar_label_names = [section.labels.names[label_index] for label_index in section.labels.polar_label_indices]
    definitions = {
        "f_avg": f"the mean F1 of {_format_labels(polar_label_names)}, from 0 to 100",
        "macro_f1": "the mean F1 of all labels, from 0 to 100",
        "accuracy": "the percentage of correct predictions",
        "mcc": "Matthews' correlation coefficient, times 100",
    }
    return f"{section.metric_title} is {definitions[section.metric]}."


def _has_context(run: Run) -> bool:
    """Return whether the run's settings give replies their context."""
    data_settings = run.settings["data"]
    if data_settings["name"] == "mtcsd":
        return bool(data_settings["use_context"])
    return bool(data_settings["columns"].get("context") or data_settings["columns"].get("parent"))


def _describe_data(section: Section) -> str:
    reference_run = section.reference_run
    source = section.dataset_source
    split_sizes = []
    for split, adjective in _SPLIT_ADJECTIVES.items():
        if row_count := reference_run.count_rows(split):
            split_sizes.append(f"{row_count:,} {adjective}")
    posts_phrase = f"{join_with_conjunction(split_sizes or ['no labelled'])} posts"
    if source:
        posts_phrase += f" from {source.name}"
        if reference_run.data.name.endswith("(changed)"):
            posts_phrase += ", with changes,"
    sentences = [f"We used {posts_phrase} on {pluralize(len(reference_run.targets), 'target')}."]

    train_targets = set(reference_run.data.label_counts.get("train", {}))
    test_targets = set(reference_run.data.label_counts.get("test", {}))
    unseen_count = len(test_targets - train_targets)
    if section.evaluation:
        sentences.append(_PROTOCOL_SENTENCES[section.evaluation])
        if not test_targets:
            sentences.append("With no test set, a held-out target was scored on all its labelled posts.")
    elif train_targets and unseen_count:
        sentences.append(
            f"Of the test set's {pluralize(len(test_targets), 'target')}, {unseen_count:,} had no training rows."
        )
    elif test_targets & train_targets and any(run.settings["cv"]["unseen_targets"] for run in section.runs):
        sentences.append("Every target of the test set also had training rows.")
    if shot_counts := sorted({run.shots for run in section.runs if run.shots is not None}):
        shots_phrase = join_with_conjunction(shot_counts, "or")
        sentences.append(f"Runs with shots had at most {shots_phrase} random labelled posts for each target.")
    if any(map(_has_context, section.runs)):
        sentences.append("Models that can use context were also given the post that each reply answered.")
    sentences.append(f"The labels were {_format_labels(list(section.labels.names))}.")
    if source and source.caveat:
        sentences.append(source.caveat)
    return " ".join(sentences)


def _describe_model(group: RunGroup) -> str:
    run = group.first_run
    description = describe_members(run.members)
    if not run.count_rows("train"):
        return f"{description}. It saw no labelled training posts."
    if len(run.members) == 1 and not run.metrics.members[0].is_joint and len(run.data.label_counts["train"]) > 1:
        description += ", trained for each target separately"
    return " ".join([f"{description}.", *describe_training(group.runs)])


def _describe_folds(run: Run) -> str:
    """Return a phrase that says how rows were assigned to folds."""
    cv_settings = run.settings["cv"]
    has_several_targets = len(run.trained_models[0].data.label_counts["train"]) > 1
    if has_several_targets and (cv_settings["unseen_targets"] or run.evaluation):
        return "with whole targets held out"
    grouping_phrases = ["near duplicates" if cv_settings.get("near_copies") else "duplicate posts"]
    if group_column := run.settings["data"]["columns"].get("group"):
        grouping_phrases.append(f"posts of the same {group_column}")
    if _has_context(run):
        grouping_phrases.append("each thread")
    return f"stratified, with {join_with_conjunction(grouping_phrases)} kept in one fold"


def _list_selected_hyperparameters(run: Run) -> list[str]:
    """Return a noun phrase for each hyperparameter that validation selects."""
    phrases = [
        describe_checkpoint_name(member.to_json_dict(), checkpoint_name)
        for model in run.trained_models
        for member in model.members
        for checkpoint_name in member.best_checkpoint
    ]
    return list(dict.fromkeys(phrases))


def _describe_validation(group: RunGroup) -> str:
    run = group.first_run
    if not any(model.cv or model.dev for model in run.trained_models):
        is_single_fit = not run.settings["cv"].get("enabled", True) and run.count_rows("train")
        return "all training rows were used in a single fit, with no tuning or calibration." if is_single_fit else ""
    purpose_phrase = "calibrated the probabilities"
    hyperparameters = _list_selected_hyperparameters(run)
    if run.settings["cv"]["select"] and hyperparameters:
        purpose_phrase = f"chose {join_with_conjunction(hyperparameters)}, and {purpose_phrase}"
    fold_counts = sorted({len(model.cv["by_fold"]) for model in run.trained_models if model.cv})
    if not fold_counts:
        return f"the dev set {purpose_phrase}."
    folds_phrase = join_with_conjunction([f"{fold_count}-fold" for fold_count in fold_counts], "or")
    method_phrase = f"{folds_phrase} cross-validation ({_describe_folds(run)})"
    if any(model.dev for model in run.trained_models):
        method_phrase = f"the dev set or, where no dev rows remained, {method_phrase}"
    return f"{method_phrase} {purpose_phrase}.{_FINAL_MODEL_SENTENCES.get(run.final_model_strategy, '')}"


def _group_names_by_description(
    groups: list[RunGroup], describe_group: Callable[[RunGroup], str]
) -> dict[str, list[str]]:
    """Map each distinct, non-empty description to the quoted names of the groups that it applies to.

    A name includes its number of shots only if the description depends on the shots.
    """
    names_by_description: dict[str, list[str]] = {}
    for base_name, shot_groups in group_by(groups, lambda group: group.base_name).items():
        descriptions = [describe_group(group) for group in shot_groups]
        if len(set(descriptions)) == 1:
            names_by_description.setdefault(descriptions[0], []).append(f"“{base_name}”")
            continue
        for description, group in zip(descriptions, shot_groups, strict=True):
            names_by_description.setdefault(description, []).append(f"“{group.name}”")
    names_by_description.pop("", None)
    return names_by_description


def _describe_scoring(section: Section) -> str:
    versions = sorted({run.version for run in section.runs})
    software_sentence = f"The software was stancelab {join_with_conjunction(versions)}."
    if not section.ranked_groups:
        return software_sentence
    seed_counts = sorted({len(group.runs) for group in section.ranked_groups})
    if seed_counts == [1]:
        seeds_phrase = "from one seed"
        resampled_phrase = "rows"
    else:
        seeds_phrase = f"as the mean over {join_with_conjunction(seed_counts, 'or')} seeds"
        resampled_phrase = "rows and seeds"
    aggregation_phrase = (
        "for each target, averaged over targets and pooled" if section.evaluation else "pooled over all rows"
    )
    sentences = [
        f"We report {section.metric_title} on {SPLIT_DESCRIPTIONS[section.split]}, {aggregation_phrase}, "
        f"{seeds_phrase}.",
        describe_metric(section),
    ]
    if section.bootstrap_scores:
        statistics_phrase = "intervals and paired tests" if len(section.bootstrap_scores) > 1 else "intervals"
        sentences.append(
            f"The 95% {statistics_phrase} come from {section.resample_count:,} bootstrap resamples "
            f"(Efron and Tibshirani, 1993) of the {resampled_phrase}."
        )
    if len(section.bootstrap_scores) > 2:
        sentences.append("Significance marks are corrected for all pairs of models (Holm, 1979).")
    return " ".join([*sentences, software_sentence])


def _format_latex_paragraphs(paragraphs: list[str], references: dict[str, Reference]) -> str:
    """Format `paragraphs` as LaTeX, with natbib's commands for the in-text citations of `references`."""
    text = "\n\n".join(map(escape_latex, paragraphs)) + "\n"
    for citation, reference in references.items():
        key = reference.bibtex_key
        if reference.year:
            text = text.replace(f"({citation})", rf"\citep{{{key}}}").replace(citation, rf"\citealp{{{key}}}")
        else:
            text += f"\\nocite{{{key}}}\n"
    return text


def build_methods_blocks(section: Section) -> list[ReportBlock]:
    """Return the methods block: paragraphs on the data, the models and the protocol, with their references."""
    # A search is described by its first trial, under the name of its runs.
    first_trials = [
        replace(trials[0], base_name=trials[0].first_run.name) for trials in section.trials_by_search.values()
    ]
    groups = list(dict.fromkeys([*section.ranked_groups, *section.groups, *first_trials]))
    model_sentences = []
    for description, names in _group_names_by_description(groups, _describe_model).items():
        subject = f"The model {names[0]}" if len(names) == 1 else f"Each of {join_with_conjunction(names)}"
        model_sentences.append(f"{subject} was {description}")

    protocol_sentences = []
    for description, names in _group_names_by_description(groups, _describe_validation).items():
        protocol_sentences.append(f"For {join_with_conjunction(names)}, {description}")
    for search_name, trials in section.trials_by_search.items():
        protocol_sentences.append(f"A search tried {len(trials):,} settings of “{search_name}”.")
    protocol_sentences.append(_describe_scoring(section))

    paragraphs = [_describe_data(section), " ".join(model_sentences), " ".join(protocol_sentences)]
    references = find_references(*paragraphs)
    reference_texts = [reference.format_text() for reference in references.values()]
    files = {
        ".md": "\n\n".join(map(escape_markdown, [*paragraphs, *reference_texts])) + "\n",
        ".tex": _format_latex_paragraphs(paragraphs, references),
    }
    content = {"paragraphs": paragraphs, "references": reference_texts}
    return [ReportBlock("methods", "Methods", "methods", content, files, list(references.values()))]
