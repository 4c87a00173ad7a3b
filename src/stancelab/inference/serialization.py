"""Writes and reads a model's directory: model.json, the training rows, and a subdirectory for each predictor."""

from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from safetensors.numpy import load_file

from stancelab import __version__
from stancelab.core.labels import LabelSet
from stancelab.core.predictions import Cascade
from stancelab.core.predictor import LoadOptions
from stancelab.core.registry import get_predictor_class
from stancelab.errors import StanceError, get_first_line
from stancelab.inference.manifest import (
    FORMAT_VERSION,
    CascadeRecord,
    ColumnHintsRecord,
    LabelSetRecord,
    LanguageProfileRecord,
    ModelManifest,
    PredictorRecord,
)
from stancelab.inference.migrations import migrate_manifest
from stancelab.inference.model_state import ModelState
from stancelab.inference.training_rows import TrainingRows
from stancelab.tables.read_options import ColumnHints
from stancelab.text.language_profile import LanguageProfile
from stancelab.utils.filesystem import atomic_write, expand_user_path, read_json, write_arrays, write_json
from stancelab.utils.hashing import compute_crc, hash_json
from stancelab.utils.validation import describe_schema_error

ModelT = TypeVar("ModelT", bound=ModelState)

MANIFEST_FILE_NAME = "model.json"
_TRAINING_ROWS_FILE_NAME = "training_rows.safetensors"


def save_model(model: ModelState, directory: Path) -> None:
    """Write `model` atomically to `directory`, which must be missing or empty."""
    if directory.is_file() or (directory.is_dir() and any(directory.iterdir())):
        raise StanceError(f"{directory} already exists. Save the model to a new or empty directory.")
    if directory.is_dir():
        directory.rmdir()  # Windows cannot replace a directory.
    with atomic_write(directory) as temporary_directory:
        predictors = []
        for predictor_number, predictor in enumerate(model.predictors, 1):
            directory_name = f"{predictor_number}-{predictor.kind}"
            config = predictor.save(temporary_directory / directory_name)
            predictors.append(PredictorRecord(kind=predictor.kind, directory_name=directory_name, config=config))
        arrays = {
            "fingerprints": model.training_rows.fingerprints,
            "out_of_fold": model.training_rows.out_of_fold_probabilities,
        }
        write_arrays(temporary_directory / _TRAINING_ROWS_FILE_NAME, arrays)
        content = _build_manifest(model, predictors, temporary_directory).to_json_dict()
        write_json(temporary_directory / MANIFEST_FILE_NAME, {**content, "checksum": hash_json(content)})


def _build_manifest(model: ModelState, predictors: list[PredictorRecord], directory: Path) -> ModelManifest:
    label_set = model.label_set
    column_hints = ColumnHintsRecord()
    if model.column_hints.column_by_role:
        column_hints = ColumnHintsRecord(
            column_by_role=model.column_hints.column_by_role, ignored_columns=model.column_hints.ignored_columns
        )
    cascade = None
    if model.cascade:
        cascade = CascadeRecord(primary_weights=model.cascade.weights, margin=model.cascade.margin)
    file_paths = [path for path in sorted(directory.rglob("*")) if path.is_file()]
    return ModelManifest(
        format_version=FORMAT_VERSION,
        stancelab_version=__version__,
        label_set=LabelSetRecord(
            names=label_set.names, definitions=label_set.definitions, target_descriptions=label_set.descriptions
        ),
        targets=model.targets,
        trained_targets=model.trained_targets,
        target_aliases=model.target_aliases,
        allowed_labels=model.stances,
        weights=model.weights,
        metrics=model.metrics,
        column_hints=column_hints,
        provenance=model.provenance,
        language_profiles={
            target: LanguageProfileRecord(languages=profile.languages, scripts=profile.scripts)
            for target, profile in model.language_profiles.items()
        },
        cascade=cascade,
        predictors=predictors,
        crc_by_file={path.relative_to(directory).as_posix(): compute_crc(path) for path in file_paths},
    )


def load_model(model_class: type[ModelT], path: Any, load_options: LoadOptions) -> ModelT:
    """Read the model in a run's directory or a model directory, once every file matches its checksum."""
    directory = _find_model_directory(path)
    manifest, checksum = _read_manifest(directory)
    if load_options.device != "cpu":
        from stancelab.utils.devices import resolve_device

        resolve_device(load_options.device)
    label_set = LabelSet(
        manifest.label_set.names, manifest.label_set.definitions, manifest.label_set.target_descriptions
    )
    predictors = []
    for record in manifest.predictors:
        predictor_class = get_predictor_class(record.kind)
        predictors.append(
            predictor_class.load(directory / record.directory_name, record.config, label_set, load_options)
        )
    training_rows = TrainingRows.create_empty(len(label_set))
    if _TRAINING_ROWS_FILE_NAME in manifest.crc_by_file:
        arrays = load_file(directory / _TRAINING_ROWS_FILE_NAME)
        training_rows = TrainingRows(arrays["fingerprints"], arrays["out_of_fold"])
    hints = manifest.column_hints
    cascade = None
    if manifest.cascade:
        cascade = Cascade(manifest.cascade.primary_weights, manifest.cascade.margin)
    return model_class(
        predictors=predictors,
        weights=manifest.weights,
        stances=manifest.allowed_labels,
        targets=manifest.targets,
        trained_targets=manifest.trained_targets,
        cascade=cascade,
        target_aliases=manifest.target_aliases,
        metrics=manifest.metrics,
        column_hints=ColumnHints(hints.column_by_role, hints.ignored_columns),
        training_rows=training_rows,
        language_profiles={
            target: LanguageProfile(record.languages, record.scripts)
            for target, record in manifest.language_profiles.items()
        },
        provenance=manifest.provenance,
        checksum=checksum,
    )


def _find_model_directory(path: Any) -> Path:
    for directory in (expand_user_path(path), expand_user_path(path) / "model"):
        if (directory / MANIFEST_FILE_NAME).is_file():
            return directory
    message = f"{path} contains no model: it has neither {MANIFEST_FILE_NAME} nor model/{MANIFEST_FILE_NAME}."
    # A sweep has its runs one level down, and a run with `evaluation` has them two levels down.
    for pattern in ("*", "*/*"):
        if manifest_paths := sorted(expand_user_path(path).glob(f"{pattern}/model/{MANIFEST_FILE_NAME}")):
            raise StanceError(f"{message} Choose one of the runs in it, such as {manifest_paths[0].parents[1]}.")
    raise StanceError(message)


def _read_manifest(directory: Path) -> tuple[ModelManifest, str]:
    """Return the manifest in the current format, and its checksum."""
    path = directory / MANIFEST_FILE_NAME
    try:
        content = read_json(path)
        version = content["format_version"]
        is_newer = version > FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise StanceError(f"{path} is damaged: {get_first_line(error)}") from error
    if is_newer:
        raise StanceError(
            f"{path} has format version {version}, and this stancelab reads up to {FORMAT_VERSION}. Upgrade stancelab."
        )
    checksum = content.pop("checksum", None)
    if checksum != hash_json(content):
        raise StanceError(f"{path} is damaged: its content doesn't match its checksum.")
    try:
        manifest = ModelManifest.model_validate(migrate_manifest(content))
    except ValidationError as error:
        raise StanceError(f"{path} is damaged: {describe_schema_error(error)}") from error
    for name, expected_crc in manifest.crc_by_file.items():
        if not (directory / name).is_file():
            raise StanceError(f"{directory / name} is missing from the model.")
        if compute_crc(directory / name) != expected_crc:
            raise StanceError(f"{directory / name} is damaged: its content doesn't match its checksum.")
    return manifest, checksum
