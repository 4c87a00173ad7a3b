"""The schema of the `data.*` settings in conf/data/."""

from typing import Annotated, ClassVar

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt

from stancelab.core.labels import LabelsOption, normalize_labels_option
from stancelab.core.text_repair import repair_text
from stancelab.errors import StanceError
from stancelab.tables.read_options import ReadOptions, validate_columns
from stancelab.utils.validation import BaseSettings, NonEmptyList

SPLIT_NAMES = ("train", "dev", "test", "unlabelled")
# Repaired like the targets that are read from files.
TargetName = Annotated[str, AfterValidator(repair_text)]


class DataSettings(BaseSettings):
    """The files of a data set, and the options for reading them and for selecting their rows."""

    # A built-in data set's name, or `custom` for the user's files.
    name: str = "custom"
    # The paths or glob patterns of each split's files. `dev` is a fixed validation set, in place of cross-validation.
    train: NonEmptyList[str] | None = None
    dev: NonEmptyList[str] | None = None
    test: NonEmptyList[str] | None = None
    unlabelled: NonEmptyList[str] | None = None
    # The files whose labels replace those of the training files.
    corrections: NonEmptyList[str] | None = None
    # The target of rows that name none.
    target: str | None = None
    # The targets of a wide table, which has a label column for each.
    targets: NonEmptyList[str] | None = None
    # The column name by role, such as `text` or `label`. A role without a name is detected from the header.
    columns: Annotated[dict[str, str | None], BeforeValidator(validate_columns)] = Field(default_factory=dict)
    # The labels' names, or a mapping from cell values to labels.
    labels: Annotated[LabelsOption, BeforeValidator(normalize_labels_option)] = None
    # The path of a YAML file that defines each label.
    codebook: str | None = None
    # The number of labelled training rows to sample for each target. None uses all rows.
    shots: NonNegativeInt | None = None
    # The targets whose rows are used for training, and for testing. None selects all.
    train_targets: NonEmptyList[TargetName] | None = None
    test_targets: NonEmptyList[TargetName] | None = None
    # Whether replies keep their context. Parent IDs keep a thread in one fold either way.
    use_context: bool = True
    # The posts' language code, or `other`. None identifies it from the texts.
    language: str | None = None
    # The files' character encoding, and the worksheet to read from a workbook. None detects them.
    encoding: str | None = None
    sheet: str | None = None

    path_keys: ClassVar[tuple[str, ...]] = (*SPLIT_NAMES, "corrections", "codebook")

    def get_read_options(self) -> ReadOptions:
        """Return the options for reading the user's files."""
        if self.target and self.targets:
            raise StanceError("Set only one of data.target and data.targets.")
        return ReadOptions.from_arguments(
            columns=self.columns,
            encoding=self.encoding,
            sheet=self.sheet,
            target=self.targets or self.target,
            labels=self.labels,
            codebook=self.codebook,
        )
