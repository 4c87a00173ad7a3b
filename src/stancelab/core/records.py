"""Schemas of the per-member training records that runs and saved models store."""

from typing import Annotated

from pydantic import ConfigDict, Field

from stancelab.utils.validation import Record, create_field_alias


class MemberRecord(Record):
    """One trained member. Any other key of its learner's metadata is stored beside these."""

    model_config = ConfigDict(extra="allow")

    name: str
    kind: str
    # Its weight in the ensemble.
    weight: float | None = None
    # Whether one model serves all targets.
    is_joint: Annotated[bool, create_field_alias("joint")] = True
    # Such as {"epoch": 4}. Empty if there was only one checkpoint.
    best_checkpoint: Annotated[dict[str, int | float | str], create_field_alias("chosen")] = Field(default_factory=dict)
    score_by_checkpoint: list[float] = Field(default_factory=list)
    # For a fallback member of a cascade: it runs on posts whose top-two margin is below this.
    cascade_margin: Annotated[float | None, create_field_alias("asked_below_margin")] = None
    teacher: str | None = None
    device: str = "cpu"
    has_attention: bool = False
    # For a member that reads word vectors: the `embeddings` choice, and the checksum of a vector file.
    embeddings_source: Annotated[str | None, create_field_alias("source")] = None
    embeddings_checksum: Annotated[str | None, create_field_alias("checksum")] = None
    encoder_revision: Annotated[str | None, create_field_alias("revision")] = None


class LearningCurve(Record):
    """The per-epoch metrics of one fit."""

    member_name: Annotated[str, create_field_alias("model")]
    target: str
    fold: int | None
    history: Annotated[list[dict[str, float]], create_field_alias("points")]
