"""The schema of model.json."""

from typing import Annotated, Any

from pydantic import Field

from stancelab.core.records import MemberRecord
from stancelab.utils.validation import Record, create_field_alias

# The version of the format of saved models and of run directories.
FORMAT_VERSION = 3


class LabelSetRecord(Record):
    """The stored form of a `LabelSet`."""

    names: tuple[str, ...]
    definitions: dict[str, str]
    target_descriptions: Annotated[dict[str, str], create_field_alias("descriptions")]


class ColumnHintsRecord(Record):
    """The training file's columns, which guide the reading of later files."""

    column_by_role: Annotated[dict[str, str], create_field_alias("remembered")] = Field(default_factory=dict)
    ignored_columns: Annotated[tuple[str, ...], create_field_alias("passed_over")] = ()


class LanguageProfileRecord(Record):
    """The stored form of a `LanguageProfile`."""

    languages: list[str]
    scripts: list[str]


class CascadeRecord(Record):
    """The stored form of a `Cascade`."""

    primary_weights: Annotated[list[float], create_field_alias("weights")]
    margin: float


class PredictorRecord(Record):
    """One predictor, whose weights are in `directory_name`."""

    kind: str
    directory_name: Annotated[str, create_field_alias("folder")]
    # Its schema depends on `kind`.
    config: Annotated[dict[str, Any], create_field_alias("shared")]


class Provenance(Record):
    """The training metadata of a model, for a report's methods paragraph. An unknown field has its default."""

    name: str | None = None
    stancelab_version: Annotated[str | None, create_field_alias("version")] = None
    seed: int | None = None
    metric: str = "f_avg"
    training_row_count: Annotated[int | None, create_field_alias("training_rows")] = None
    fold_count: Annotated[int, create_field_alias("folds")] = 0
    # The `model` section of the configuration.
    settings: dict[str, Any] = Field(default_factory=dict)
    members: list[MemberRecord] = Field(default_factory=list)


class ModelManifest(Record):
    """The content of model.json, apart from the `checksum` of that content."""

    format_version: int
    stancelab_version: Annotated[str, create_field_alias("stancelab")]
    label_set: Annotated[LabelSetRecord, create_field_alias("labels")]
    targets: list[str] | None
    trained_targets: list[str]
    target_aliases: Annotated[dict[str, str], create_field_alias("aliases")]
    allowed_labels: Annotated[list[str], create_field_alias("stances")]
    weights: list[float]
    # `StanceModel.metrics`.
    metrics: dict[str, Any]
    column_hints: Annotated[ColumnHintsRecord, create_field_alias("layout")]
    provenance: Provenance
    language_profiles: dict[str, LanguageProfileRecord]
    cascade: CascadeRecord | None = None
    predictors: Annotated[list[PredictorRecord], create_field_alias("parts")]
    # The CRC-32 of every other file, by relative path.
    crc_by_file: Annotated[dict[str, int], create_field_alias("files")]
