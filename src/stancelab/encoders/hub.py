"""Finds a pretrained encoder on disk or on Hugging Face, pins its revision, validates its files and loads it."""

import logging
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from stancelab.core.predictor import DropCachesOnPickleMixin
from stancelab.encoders.records import EncoderSourceRecord
from stancelab.errors import StanceError, format_list, get_first_line
from stancelab.utils.console import log, suppress_logs
from stancelab.utils.filesystem import expand_user_path, read_json
from stancelab.utils.hashing import compute_checksum

# The default encoder of each role, by language. None of them was trained on a stance benchmark.
ENCODERS_BY_ROLE = {
    "sentence": {
        "en": "sentence-transformers/all-mpnet-base-v2",
        "zh": "google-bert/bert-base-chinese",
        "other": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    },
    "nli": {
        "en": "MoritzLaurer/DeBERTa-v3-large-mnli-fever-anli-ling-wanli",
        "zh": "joeddav/xlm-roberta-large-xnli",
        "other": "joeddav/xlm-roberta-large-xnli",
    },
    "nli-base": {
        "en": "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli",
        "zh": "MoritzLaurer/mDeBERTa-v3-base-xnli-multilingual-nli-2mil7",
        "other": "MoritzLaurer/mDeBERTa-v3-base-xnli-multilingual-nli-2mil7",
    },
}
# The commit of each default encoder. The general heads were fitted on these, and other weights would not match them.
PINNED_REVISIONS = {
    "sentence-transformers/all-mpnet-base-v2": "e8c3b32edf5434bc2275fc9bab85f82640a19130",
    "google-bert/bert-base-chinese": "8f23c25b06e129b6c986331a13d8d025a92cf0ea",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": "e8f8c211226b894fcb81acc59f3b34ba3efd5f42",
    "MoritzLaurer/DeBERTa-v3-large-mnli-fever-anli-ling-wanli": "b3546ea6b0346eb6f8d5d68b13c7dc6d0376b3d7",
    "joeddav/xlm-roberta-large-xnli": "b227ee8435ceadfa86dc1368a34254e2838bf242",
    "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli": "6f5cf0a2b59cabb106aca4c287eed12e357e90eb",
    "MoritzLaurer/mDeBERTa-v3-base-xnli-multilingual-nli-2mil7": "b5113eb38ab63efdd7f280f8c144ea8b13f978ce",
}

_COMMIT_PATTERN = re.compile("[0-9a-f]{40}")
_ENCODER_FILE_SUFFIXES = (".json", ".safetensors", ".txt", ".model", ".codes")
_DOWNLOAD_PATTERNS = ["*.json", "model*.safetensors", "*.txt", "*.model", "*.codes"]
_VOCABULARY_PATTERNS = ("tokenizer.json", "vocab.*", "*.model")
_WEIGHTS_FILE_NAME = "model.safetensors"
_SHARD_INDEX_FILE_NAME = "model.safetensors.index.json"
_MISSING_SAFETENSORS_MESSAGE = (
    "model.safetensors is missing. Weights in a .bin file are a pickle, which can run code: if you trust them, load "
    "the model in transformers, call save_pretrained(DIRECTORY) on it and on its tokenizer, and use that directory"
)
# The subdirectory of a saved model that holds the copy of a local encoder.
_COPY_DIRECTORY_NAME = "encoder"
_NLI_LABELS = ("entailment", "neutral", "contradiction")


def _is_valid_file(path: Path) -> bool:
    """Return whether `path` exists and, if it is a JSON or safetensors file, can be parsed."""
    try:
        if path.suffix == ".json":
            read_json(path)
        elif path.suffix == ".safetensors":
            safe_open(path, "numpy")
    except (OSError, ValueError, SafetensorError):
        return False
    return path.is_file()


def _is_truncated_json(path: Path) -> bool:
    """Check only the closing brace of a JSON object that is too large to parse at every start."""
    return not (path.is_file() and path.read_bytes().rstrip().endswith(b"}"))


def _find_file_problem(directory: Path) -> str | None:
    """Describe the first missing or damaged file of the encoder in `directory`, or return None.

    Without the tokenizer's files, transformers would silently load an empty tokenizer.
    """
    weight_file_names = [_WEIGHTS_FILE_NAME]
    if _is_valid_file(directory / _SHARD_INDEX_FILE_NAME):
        weight_file_names = sorted(set(read_json(directory / _SHARD_INDEX_FILE_NAME)["weight_map"].values()))
    elif (directory / "config.json").exists() and not (directory / _WEIGHTS_FILE_NAME).exists():
        return _MISSING_SAFETENSORS_MESSAGE
    truncated_file_names = [path.name for path in directory.glob("tokenizer*.json") if _is_truncated_json(path)]
    for file_name in ["config.json", *weight_file_names, *truncated_file_names]:
        if not _is_valid_file(directory / file_name):
            return f"{file_name} is missing or truncated"
    if not any(any(directory.glob(pattern)) for pattern in _VOCABULARY_PATTERNS):
        return "its tokenizer files are missing"
    return None


def make_missing_weights_error(encoder: object, weight_names: Sequence[str]) -> StanceError:
    """Return the error for an encoder whose safetensors files lack weights that its config.json requires."""
    return StanceError(
        f"Cannot load the encoder {encoder}: its safetensors files lack {format_list(weight_names, 3)}, which its "
        "config.json requires. Download it again, or export the whole model with save_pretrained()."
    )


@contextmanager
def _convert_hub_errors(name: str) -> Iterator[None]:
    """Convert any error in downloading the encoder `name` to a `StanceError`."""
    from huggingface_hub.errors import GatedRepoError

    try:
        yield
    except GatedRepoError as error:
        raise StanceError(
            f"The encoder {name} is gated. Accept its terms on its Hugging Face page, then run `hf auth login`."
        ) from error
    except Exception as error:  # The hub's HTTP client raises many exception types.
        raise StanceError(
            f"The encoder {name} is not a local directory, and downloading it from Hugging Face failed "
            f"({get_first_line(error)[:150]}). Without a connection, use a directory that contains it, or train with "
            "embeddings=word2vec or model=svm."
        ) from error


def _get_snapshot_directory(name: str, revision: str | None) -> Path:
    """Return the hub cache's directory for `revision`, downloading its config.json if necessary."""
    from huggingface_hub.constants import HF_HUB_CACHE

    # This is the documented layout of the cache. The hub's functions would import its HTTP client.
    commit_directory = Path(HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots", revision or "")
    if _COMMIT_PATTERN.fullmatch(revision or "") and (commit_directory / "config.json").is_file():
        return commit_directory
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    with _convert_hub_errors(name):
        config_path = try_to_load_from_cache(name, "config.json", revision=revision)
        if not isinstance(config_path, str):
            config_path = hf_hub_download(name, "config.json", revision=revision)
    return Path(config_path).parent


@cache
def resolve_commit(name: str, revision: str | None) -> str:
    """Return the commit hash of `revision`, or of the main branch if it is None."""
    return _get_snapshot_directory(name, revision).name


def download_encoder(name: str, commit: str) -> Path:
    """Return the encoder's directory in the hub cache, using the network only if a file is missing or damaged."""
    directory = _get_snapshot_directory(name, commit)
    if not _find_file_problem(directory):
        return directory
    from huggingface_hub import snapshot_download

    encoder_paths = [path for path in directory.iterdir() if path.suffix in _ENCODER_FILE_SUFFIXES]
    damaged_paths = [path for path in encoder_paths if not _is_valid_file(path)]
    for path in damaged_paths:
        # A snapshot's files are symbolic links to blobs, so both are removed.
        path.resolve().unlink(missing_ok=True)
        path.unlink(missing_ok=True)
    options: dict[str, Any] = {"revision": commit, "allow_patterns": _DOWNLOAD_PATTERNS, "ignore_patterns": ["*/*"]}
    # The weights are nearly all of the bytes, so one connection is as fast as several.
    options["max_workers"] = 1
    with _convert_hub_errors(name):
        file_infos = snapshot_download(name, dry_run=True, **options)
        byte_count = sum(file_info.file_size for file_info in file_infos if file_info.will_download)
        log.warning("Downloading %s: %s MB", name, f"{byte_count / 1e6:,.0f}")
        snapshot_download(name, **options)
    if problem := _find_file_problem(directory):
        raise StanceError(f"Cannot load the encoder {name}: {problem}.")
    return directory


@dataclass
class EncoderSource(DropCachesOnPickleMixin):
    """An encoder's files: a Hugging Face repository and commit, or a local directory and its checksum."""

    name: str
    revision: str
    local_directory: Path | None = None

    @cached_property
    def path(self) -> Path:
        """The directory with the encoder's validated files. The first access downloads any that are missing."""
        if not self.local_directory:
            return download_encoder(self.name, self.revision)
        if problem := _find_file_problem(self.local_directory):
            raise StanceError(f"Cannot load the encoder from {self.local_directory}: {problem}.")
        return self.local_directory

    @cached_property
    def config(self) -> dict[str, Any]:
        """The content of config.json."""
        config: dict[str, Any] = read_json(self.path / "config.json")
        return config

    @cached_property
    def layer_count(self) -> int:
        """The number of transformer layers."""
        return int(self.config.get("num_hidden_layers") or self.load_pretrained("AutoConfig").num_hidden_layers)

    @cached_property
    def nli_label_indices(self) -> list[int] | None:
        """The indices of entailment, neutral and contradiction among the logits, or None if it is not an NLI model."""
        index_by_label = {str(label).lower(): int(index) for index, label in self.config.get("id2label", {}).items()}
        if set(index_by_label) != set(_NLI_LABELS):
            return None
        return [index_by_label[label] for label in _NLI_LABELS]

    def load_pretrained(self, auto_class: str, **options: Any) -> Any:
        """Call `transformers.<auto_class>.from_pretrained`. A failure or a missing weight raises `StanceError`."""
        path = self.path
        if auto_class == "AutoModel" and "t5" in self.config.get("model_type", ""):
            auto_class = "AutoModelForTextEncoding"  # T5's decoder would require separate inputs.
        has_weights = auto_class.startswith("AutoModel")
        if has_weights:
            options |= {"use_safetensors": True, "output_loading_info": True}
        import transformers

        loader = getattr(transformers, auto_class)
        was_progress_bar_enabled = transformers.logging.is_progress_bar_enabled()
        transformers.logging.disable_progress_bar()
        try:
            with suppress_logs(logging.getLogger("transformers")):  # It logs every unused weight.
                result = loader.from_pretrained(path, trust_remote_code=False, **options)
        except Exception as error:  # transformers raises many exception types.
            raise StanceError(f"Cannot load the encoder {self.name}: {get_first_line(error)}") from error
        finally:
            if was_progress_bar_enabled:
                transformers.logging.enable_progress_bar()
        if not has_weights:
            return result
        model, loading_info = result
        # transformers initializes a missing weight at random. Only a classifier uses the pooler.
        uses_pooler = auto_class == "AutoModelForSequenceClassification"
        missing_names = [name for name in loading_info["missing_keys"] if uses_pooler or not name.startswith("pooler.")]
        if missing_names:
            raise make_missing_weights_error(self.name, sorted(missing_names))
        return model

    def save(self, directory: Path) -> EncoderSourceRecord:
        """Return this source's record. Copy a local encoder into `directory`, since it cannot be downloaded."""
        if self.local_directory:
            copy_directory = directory / _COPY_DIRECTORY_NAME
            copy_directory.mkdir(parents=True)
            for path in self.local_directory.iterdir():
                if path.suffix in _ENCODER_FILE_SUFFIXES:
                    shutil.copyfile(path, copy_directory / path.name)
        return EncoderSourceRecord(name=self.name, revision=self.revision, is_copied=bool(self.local_directory))

    @classmethod
    def from_record(cls, directory: Path, record: EncoderSourceRecord) -> "EncoderSource":
        """Recreate the source that `save` wrote to `directory` and described in `record`."""
        local_directory = directory.resolve() / _COPY_DIRECTORY_NAME if record.is_copied else None
        return cls(record.name, record.revision, local_directory)


def find_encoder(identifier: str, language: str) -> EncoderSource:
    """Resolve `identifier`: a role, a local directory, or a Hugging Face name with an optional `@revision`."""
    name = identifier
    if identifier in ENCODERS_BY_ROLE:
        name_by_language = ENCODERS_BY_ROLE[identifier]
        name = name_by_language.get(language, name_by_language["other"])
    directory = expand_user_path(name)
    if directory.is_dir():
        return EncoderSource(directory.resolve().name, compute_checksum(directory), directory.resolve())
    name, _, revision = name.partition("@")
    return EncoderSource(name, resolve_commit(name, revision or PINNED_REVISIONS.get(name)))
