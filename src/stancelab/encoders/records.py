"""The schema of an encoder in a saved model."""

from typing import Annotated

from stancelab.utils.validation import Record, create_field_alias


class EncoderSourceRecord(Record):
    """The saved form of an `EncoderSource`."""

    name: str
    revision: str
    # Whether the model's directory holds a copy of the encoder's files.
    is_copied: Annotated[bool, create_field_alias("copied")]


class EncoderOptionsRecord(Record):
    """The saved form of `EncoderOptions`."""

    precision: str
    preprocessing_version: Annotated[int, create_field_alias("recipe")]
    tokenizer_checksum: Annotated[str | None, create_field_alias("check")] = None


class EncoderRecord(Record):
    """The saved form of an `Encoder`."""

    source: Annotated[EncoderSourceRecord, create_field_alias("encoder")]
    options: Annotated[EncoderOptionsRecord, create_field_alias("reading")]


class HypothesisEncoderRecord(EncoderRecord):
    """The saved form of a `HypothesisEncoder`. None in the pooling's fields selects the encoder's default."""

    hypothesis_names: Annotated[list[str], create_field_alias("hypotheses")]
    layer_groups: Annotated[tuple[tuple[int, ...], ...] | None, create_field_alias("layers")]
    has_nli_logits: Annotated[bool | None, create_field_alias("verdict")]
    # Formats 1 and 2 lack this key, and truncate a long post.
    uses_windows: bool = False
