"""Descriptions of a model and its members for a methods section. Each model package supplies its own phrases."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from stancelab.core.references import Reference
from stancelab.core.registry import MODEL_KINDS, get_model_package, get_settings_class
from stancelab.evaluation.metrics import METRIC_TITLES
from stancelab.report.citations import REFERENCES

if TYPE_CHECKING:
    from stancelab.inference.stance_model import StanceModel

# One ensemble member's saved settings, merged with the record that its learner wrote.
MemberMetadata = Mapping[str, Any]


def lowercase_first_letter(text: str) -> str:
    """Return `text` with a lower-case first letter, for use inside a sentence."""
    return text[:1].lower() + text[1:]


def join_with_conjunction(items: Sequence[object], conjunction: str = "and") -> str:
    """Join items as "a, b and c", or with semicolons if an item contains a comma."""
    *leading_items, last_item = map(str, items)
    if not leading_items:
        return last_item
    if any(", " in item for item in (*leading_items, last_item)):
        return f"{'; '.join(leading_items)}; {conjunction} {last_item}"
    return f"{', '.join(leading_items)} {conjunction} {last_item}"


def pluralize(count: int, noun: str) -> str:
    """Format a count with its noun, such as "1 post" or "1,200 posts"."""
    suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{suffix}"


def _iterate_member_settings(settings: MemberMetadata) -> Iterator[MemberMetadata]:
    """Yield the saved settings of each model that is trained, at any depth of nesting."""
    if settings.get("kind") not in MODEL_KINDS:
        return
    members = get_settings_class(settings["kind"]).list_saved_members(settings)
    if members is None:
        yield settings
    else:
        for member in members:
            yield from _iterate_member_settings(member)


def merge_member_settings(records: Sequence[MemberMetadata], model_settings: MemberMetadata) -> list[MemberMetadata]:
    """Merge each member record with the settings of the member that has the same name."""
    all_settings = list(_iterate_member_settings(model_settings))
    members: list[MemberMetadata] = []
    for record in records:
        member_settings = next((settings for settings in all_settings if settings["name"] == record.get("name")), {})
        members.append({**member_settings, **record})
    return members


def _call_package_hook(member: MemberMetadata, hook_name: str) -> Any:
    """Return the result of a hook in the member's model package, or None if the package does not define it."""
    hook = getattr(get_model_package(member["kind"]), hook_name, None)
    return hook(member) if callable(hook) else hook


def summarize_member(member: MemberMetadata) -> str:
    """Return a short, capitalized summary of a member, without a full stop."""
    package = get_model_package(member["kind"])
    docstring = (package and package.__doc__) or f"A model of the kind {member['kind']}"
    summary = str(_call_package_hook(member, "summarize_member") or docstring.splitlines()[0].rstrip("."))
    if member.get("teacher"):
        summary += ", distilled from another model"
    return summary


def describe_member(member: MemberMetadata) -> str:
    """Return a noun phrase that describes a member, with its citations."""
    description = _call_package_hook(member, "describe_member")
    if not description:
        return lowercase_first_letter(summarize_member(member))
    if member.get("teacher"):
        return f"{description}, which also learned from a teacher model's labels of unlabelled posts"
    return str(description)


def get_default_optimizer_name(member: MemberMetadata) -> str | None:
    """Return the optimizer of a member that is trained by gradient descent, or None for any other member."""
    optimizer_name: str | None = _call_package_hook(member, "OPTIMIZER_NAME")
    return optimizer_name


def describe_checkpoint_name(member: MemberMetadata, checkpoint_name: str) -> str:
    """Return a noun phrase for the hyperparameter that validation selects for a member."""
    return str(_call_package_hook(member, "CHECKPOINT_PHRASE") or f"the setting of {checkpoint_name}")


def is_always_refitted(member: MemberMetadata) -> bool:
    """Return whether a member is refitted on all rows regardless of `cv.final`."""
    return member["kind"] in MODEL_KINDS and get_settings_class(member["kind"]).always_refit


def summarize_members(members: Sequence[MemberMetadata]) -> str:
    """Return a short summary of the model that consists of `members`."""
    if len(members) == 1:
        return summarize_member(members[0])
    distinct_summaries = dict.fromkeys(lowercase_first_letter(summarize_member(member)) for member in members)
    return f"An ensemble of {len(members)}: " + "; ".join(distinct_summaries)


def _describe_cascade_condition(member: MemberMetadata) -> str:
    """Return a clause that says when a cascade runs this member, or "" if it runs on every row."""
    margin = member.get("asked_below_margin")
    if margin is None or margin > 1:
        return ""
    return f", run only where the other models put the top two labels' probabilities within {margin:.2f}"


def describe_members(members: Sequence[MemberMetadata]) -> str:
    """Return a noun phrase that describes the model that consists of `members`, with its citations."""
    descriptions = [describe_member(member) + _describe_cascade_condition(member) for member in members]
    if len(descriptions) == 1:
        return descriptions[0]
    return f"a weighted ensemble of {len(descriptions)} models: {join_with_conjunction(descriptions)}"


def describe_model(model: "StanceModel") -> str:
    """Describe a model's members, training set size and validation scores, without quoting any post."""
    provenance = model.provenance
    records = [record.to_json_dict() for record in provenance.members]
    if not records:
        records = [{"kind": predictor.kind} for predictor in model.predictors]
    description = f"The model was {describe_members(merge_member_settings(records, provenance.settings))}."
    if provenance.training_row_count == 0:
        return f"{description} It saw no labelled training posts."

    clauses = []
    if provenance.training_row_count:
        clauses.append(f"learned from {pluralize(provenance.training_row_count, 'labelled post')}")
    metric = provenance.metric
    fold_prefix = f"{provenance.fold_count}-fold " if provenance.fold_count else ""
    for split, split_phrase in (("cv", f"in {fold_prefix}cross-validation"), ("dev", "on a dev set")):
        if scores := model.metrics.get(split):
            clauses.append(f"scored {scores[metric]:.1f} ({METRIC_TITLES[metric]}, of 100) {split_phrase}")
    return f"{description} It {' and '.join(clauses)}." if clauses else description


def find_references(*paragraphs: str, extra_references: Mapping[str, Reference] | None = None) -> dict[str, Reference]:
    """Return the bibliography entries that the paragraphs cite, by in-text citation, in alphabetical order.

    `extra_references` maps further in-text citations, such as "Du et al., 2017", to their entries.
    """
    entry_by_citation = {**REFERENCES, **(extra_references or {})}
    for kind in MODEL_KINDS:
        entry_by_citation |= getattr(get_model_package(kind), "REFERENCES", {})
    return {
        citation: entry
        for citation, entry in sorted(entry_by_citation.items())
        if any(citation in paragraph for paragraph in paragraphs)
    }
