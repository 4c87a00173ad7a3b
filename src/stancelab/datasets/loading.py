"""Loads a corpus from the `data.*` settings and from any in-memory tables."""

import glob
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from stancelab.core.labels import NONE, LabelReader
from stancelab.core.posts import Posts
from stancelab.core.settings import CvSettings
from stancelab.datasets.annotations import RowCounts, read_posts
from stancelab.datasets.benchmarks import BENCHMARKS, BenchmarkFile, ConversationFile, download_benchmark
from stancelab.datasets.codebook import create_label_reader
from stancelab.datasets.corpus import MISSING_LABEL_KEY, Corpus
from stancelab.datasets.correction_reader import Correction, read_corrections, require_target_of_edits
from stancelab.datasets.corrections import apply_corrections
from stancelab.datasets.label_conflicts import merge_conflicting_rows
from stancelab.datasets.mtcsd import read_conversations
from stancelab.datasets.settings import SPLIT_NAMES, DataSettings
from stancelab.datasets.target_holdout import get_held_out_targets, select_targets
from stancelab.errors import StanceError, format_list
from stancelab.tables.columns import Columns
from stancelab.tables.read_options import ColumnHints, ReadOptions
from stancelab.tables.reader import is_path, open_table
from stancelab.tables.target_expansion import expand_wide_labels, repeat_rows_for_targets
from stancelab.utils.console import log
from stancelab.utils.filesystem import expand_user_path
from stancelab.utils.hashing import compute_checksum

SAMPLE_DIRECTORY = Path(__file__).parent.parent / "data" / "sample"
DATASET_NAMES = ("sample", "custom", *BENCHMARKS)
_LABELLED_SPLITS = ("train", "dev")
# A file that matches the patterns of several of these keys is used for the first.
_SOURCE_KEYS_BY_PRIORITY = ("test", "dev", "corrections", "train", "unlabelled")


def expand_glob(pattern: Any) -> list[Path]:
    """Return the sorted paths that a glob `pattern` matches, or `pattern` itself if it exists or matches nothing."""
    path = expand_user_path(pattern)
    if path.exists() or glob.escape(str(path)) == str(path):
        return [path]
    return [Path(name) for name in sorted(glob.glob(str(path), recursive=True))] or [path]


def _expand_patterns(patterns: Sequence[Any], excluded_paths: set[Path]) -> list[Path]:
    """Return each file of `patterns` once. A glob omits `excluded_paths`, so that *.csv never trains on a test file."""
    path_by_resolved_path: dict[Path, Path] = {}
    for pattern in patterns:
        paths = expand_glob(pattern)
        is_glob = paths != [expand_user_path(pattern)]
        if is_glob:
            paths = [path for path in paths if path.resolve() not in excluded_paths]
        if not paths:
            raise StanceError(
                f"{pattern} matches only files that are already used for another split or as corrections."
            )
        path_by_resolved_path |= {path.resolve(): path for path in paths}
    return list(path_by_resolved_path.values())


def _resolve_sources(settings: DataSettings, tables: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Return the files or tables of each split and of the corrections. A user's source replaces a built-in one."""
    if settings.name not in DATASET_NAMES:
        raise StanceError(f"Unknown data {settings.name!r}. Choices: {format_list(DATASET_NAMES)}.")
    sources: dict[str, list[Any]] = {split: [] for split in SPLIT_NAMES}
    if settings.name == "sample":
        sources |= {"train": [SAMPLE_DIRECTORY / "train.tsv"], "test": [SAMPLE_DIRECTORY / "test.tsv"]}
    elif benchmark := BENCHMARKS.get(settings.name):
        download_benchmark(benchmark)
        sources = {split: list(getattr(benchmark, split)) for split in SPLIT_NAMES}
    assigned_paths: set[Path] = set()
    for key in _SOURCE_KEYS_BY_PRIORITY:
        user_source = getattr(settings, key) if tables.get(key) is None else tables[key]
        patterns = [user_source] if is_path(user_source) else user_source
        if isinstance(patterns, list | tuple) and all(map(is_path, patterns)):
            sources[key] = _expand_patterns(patterns, assigned_paths)
            assigned_paths |= {path.resolve() for path in sources[key]}
        elif user_source is not None:
            sources[key] = [user_source]
    return sources


class _CorpusReader:
    """Reads a corpus's files, and collects their metadata.

    The read options apply to the user's first file. Later files inherit its columns where they have them.
    """

    def __init__(self, settings: DataSettings, label_reader: LabelReader) -> None:
        self.read_options = settings.get_read_options()
        self.label_reader = label_reader
        self.use_context = settings.use_context
        self.benchmark = BENCHMARKS.get(settings.name)
        self.target_aliases = self.benchmark.target_aliases if self.benchmark else {}
        self.row_counts: RowCounts = Counter()
        self.checksums: dict[str, str] = {}
        # From the user's first file.
        self.column_hints: ColumnHints | None = None
        self.test_subset_masks: dict[str, np.ndarray] = {}
        # The splits with a file that has no ID column, so that its IDs are row numbers.
        self.splits_without_ids: set[str] = set()
        self.has_expanded_rows = False
        # The targets of the first wide file, which later files without targets share.
        self.wide_targets: tuple[str, ...] = ()
        # The comma-separated names of each wide file's label columns.
        self.wide_label_names: set[str] = set()

    def read_split(self, sources: Sequence[Any], split: str) -> Posts:
        """Return the rows of all of a split's `sources`. A benchmark's rows and test rows are never merged."""
        posts_by_file = [self._read_source(source, split) for source in sources]
        if split in _LABELLED_SPLITS and not all(map(_is_built_in, sources)):
            return merge_conflicting_rows(posts_by_file, split not in self.splits_without_ids, self.row_counts)
        return sum(posts_by_file, Posts())

    def read_corrections(self, source: Any) -> list[Correction]:
        """Return the corrections in `source`. Those that name no target get `data.target`."""
        read_options = replace(self.read_options, allow_missing_text=True)
        with open_table(source, read_options, "the table of corrections") as table:
            columns = Columns(table, read_options)
            self._expand_wide_labels(columns, self.wide_targets)
            require_target_of_edits(columns)
            corrections = list(read_corrections(columns, self.label_reader))
        self._record_source(source, columns)
        for index, correction in enumerate(corrections):
            target = correction.target or read_options.target or ""
            corrections[index] = replace(correction, target=self.target_aliases.get(target, target))
        return corrections

    def _read_conversations(self, file: ConversationFile) -> Posts:
        for used_file in (file, file.text_file):
            self.checksums[f"{used_file.path.parent.name}/{used_file.name}"] = used_file.sha256
        return read_conversations(file.path, file.text_file.path, file.target, self.label_reader)

    def _read_source(self, source: Any, split: str) -> Posts:
        if isinstance(source, ConversationFile):
            return self._read_conversations(source)
        is_built_in = _is_built_in(source)
        read_options = ReadOptions(encoding=getattr(source, "encoding", None)) if is_built_in else self.read_options
        if isinstance(source, BenchmarkFile):
            source = source.path
        with open_table(source, read_options, f"the {split} table") as table:
            columns = Columns(table, read_options)
            if not is_built_in:
                self._expand_targets(columns, split)
            has_labels = split in _LABELLED_SPLITS or (split == "test" and columns.find_column("label"))
            label_reader = self.label_reader if has_labels else None
            posts = read_posts(columns, label_reader, self.row_counts, require_target=split != "unlabelled")
            if split == "train" and "group" in read_options.inherited_columns:
                columns.require_column("group")
            if self.benchmark and split == "test" and is_built_in:
                for name, (column_name, value) in self.benchmark.test_subsets.items():
                    column = columns.get_column(column_name)
                    self.test_subset_masks[name] = np.array(
                        [column.get_value(cells) == value for _, cells in table.iterate_rows()]
                    )
        if not columns.find_column("id"):
            self.splits_without_ids.add(split)
        self._record_source(source, None if is_built_in else columns)
        return replace(posts, targets=[self.target_aliases.get(target, target) for target in posts.targets])

    def _expand_wide_labels(
        self, columns: Columns, default_targets: Sequence[str], require_target: bool = False
    ) -> bool:
        """Call `expand_wide_labels`, and keep a table with a target column from inheriting a wide file's labels."""
        if expand_wide_labels(columns, default_targets, require_target):
            self.wide_label_names.add(columns.require_column("label").name)
            return True
        # An output of `predict` copies these columns to each target's row, where they would count as coders' votes.
        label_names = [column.name for column in columns.columns_by_role.get("label", ())]
        if len(label_names) > 1 and any(set(label_names) == set(names.split(",")) for names in self.wide_label_names):
            del columns.columns_by_role["label"]
        return False

    def _expand_targets(self, columns: Columns, split: str) -> None:
        """Give a wide table, or an unlabelled table that names no target, a row for each post and target."""
        default_targets = self.wide_targets or tuple(self.label_reader.labels.descriptions)
        if split != "unlabelled" and self._expand_wide_labels(columns, default_targets, require_target=True):
            self.wide_targets = self.wide_targets or columns.expanded_targets
            return
        if columns.has_detectable_column("target"):
            return
        if split == "unlabelled":
            # A codebook alone gives no targets here, since unlabelled posts need none.
            repeat_rows_for_targets(columns, self.wide_targets)
        elif len(default_targets) == 1 or (split == "test" and not columns.has_detectable_column("label")):
            repeat_rows_for_targets(columns, default_targets)

    def _get_hints(self, columns: Columns) -> ColumnHints:
        """Return the hints that the model stores, which name no context or parent column unless `use_context`."""
        hints = columns.get_hints()
        if self.use_context:
            return hints
        column_by_role = {
            role: name for role, name in hints.column_by_role.items() if role not in ("context", "parent")
        }
        return replace(hints, column_by_role=column_by_role)

    def _record_source(self, source: Any, columns: Columns | None) -> None:
        """Record a file's checksum and, for a user's source, its `columns` for the files that follow."""
        if columns:
            log.info("%s", columns.describe_roles())
            self.has_expanded_rows |= bool(columns.expanded_targets)
            self.column_hints = self.column_hints or self._get_hints(columns)
            if not self.read_options.is_subsequent_file:
                # A target that a codebook gave to this file must not override the target column of a later one.
                self.read_options = columns.get_next_file_options().with_targets(self.read_options.explicit_targets)
        if is_path(source):
            name = str(source) if source.name in self.checksums else source.name
            self.checksums[name] = compute_checksum(source) if source.is_file() else ""


def _is_built_in(source: Any) -> bool:
    return isinstance(source, BenchmarkFile) or (isinstance(source, Path) and source.parent == SAMPLE_DIRECTORY)


@dataclass(frozen=True)
class RawCorpus:
    """A data set as it was read: its rows are not yet corrected, selected or cleaned."""

    corpus: Corpus
    # None if no corrections were given.
    corrections: list[Correction] | None
    # Whether the training and dev rows' IDs are from their files, and not row numbers.
    has_ids: bool


def load_corpus(
    settings: DataSettings, tables: Mapping[str, Any] | None = None, seed: int = 0, cv: CvSettings | None = None
) -> Corpus:
    """Read, correct, filter and clean the data set that `settings` describes, and log a summary.

    Args:
        settings: The `data.*` settings.
        tables: Sources that override those in `settings`, keyed by a split's name, "corrections" or "codebook".
        seed: The seed for sampling `data.shots` rows.
        cv: The cross-validation settings, which determine whether test targets are held out of training.

    Raises:
        StanceError: A file cannot be read, or its content conflicts with `settings`.
    """
    return prepare_corpus(read_corpus(settings, tables), settings, seed, cv)


def read_corpus(settings: DataSettings, tables: Mapping[str, Any] | None = None) -> RawCorpus:
    """Read the files of `settings`, or the `tables` that override them, as the first step of `load_corpus`."""
    tables = tables or {}
    label_reader = create_label_reader(settings.labels, tables.get("codebook") or settings.codebook)
    reader = _CorpusReader(settings, label_reader)
    sources = _resolve_sources(settings, tables)
    train, dev, test, unlabelled = (reader.read_split(sources[split], split) for split in SPLIT_NAMES)
    corrections = []
    for source in sources.get("corrections", ()):
        corrections += reader.read_corrections(source)
    if settings.target and reader.column_hints is None:
        raise StanceError(
            f"data.target is for files that name no target. "
            f"For one of {settings.name}'s targets, set data.train_targets and data.test_targets."
        )
    if len(settings.targets or ()) > 1 and not reader.has_expanded_rows:
        raise StanceError(
            "data.targets is for files that name no target, and have a label column for each. "
            "To select the rows of some targets, set data.train_targets and data.test_targets."
        )
    corpus = Corpus(
        settings.name,
        label_reader.labels,
        train,
        dev,
        test,
        unlabelled,
        reader.row_counts,
        reader.checksums,
        reader.column_hints or ColumnHints(),
        reader.target_aliases,
        reader.test_subset_masks,
        settings.language,
    )
    has_ids = reader.splits_without_ids.isdisjoint(_LABELLED_SPLITS)
    return RawCorpus(corpus, corrections if "corrections" in sources else None, has_ids)


def get_corpus_name(raw_corpus: RawCorpus, settings: DataSettings) -> str:
    """Return the data set's name, with a suffix if a benchmark's rows differ from those of its published scores."""
    overrides = (settings.train, settings.dev, settings.test, settings.train_targets, settings.test_targets)
    is_changed = any(overrides) or bool(raw_corpus.corrections)
    return f"{settings.name} (changed)" if is_changed and settings.name != "custom" else settings.name


def prepare_corpus(raw_corpus: RawCorpus, settings: DataSettings, seed: int, cv: CvSettings | None) -> Corpus:
    """Correct, filter and clean `raw_corpus`, and log a summary, as the second step of `load_corpus`."""
    corpus = replace(raw_corpus.corpus, name=get_corpus_name(raw_corpus, settings))
    if raw_corpus.corrections is not None:
        held_out_targets = get_held_out_targets(settings.train_targets, settings.test_targets)
        held_out_train_targets = [] if len(corpus.test) else held_out_targets
        corpus = apply_corrections(corpus, raw_corpus.corrections, raw_corpus.has_ids, held_out_train_targets)
    if not settings.use_context:
        corpus = corpus.drop_contexts()
    corpus = select_targets(corpus, settings.train_targets, settings.test_targets, cv).clean_splits()
    if settings.shots is not None:
        corpus = corpus.sample_shots(settings.shots, seed)
    _log_summary(corpus)
    if settings.shots is None:
        _warn_if_none_label_was_lost(corpus)
    return corpus


def _log_summary(corpus: Corpus) -> None:
    posts_by_split = {"training": corpus.train, "dev": corpus.dev, "test": corpus.test, "unlabelled": corpus.unlabelled}
    split_sizes = ", ".join(f"{len(posts):,} {split}" for split, posts in posts_by_split.items() if len(posts))
    log.info("Data: %s, %s posts", corpus.name, split_sizes or "no")
    for reason, row_count in corpus.row_counts.items():
        # Rows that were not kept are logged as warnings, which Python displays without any logging configuration.
        level = logging.INFO if ", kept" in reason else logging.WARNING
        log.log(level, "  %s %s", f"{row_count:,}", reason)


def _warn_if_none_label_was_lost(corpus: Corpus) -> None:
    """Warn if some training rows have no label and none is labelled NONE, as after reading a file with pandas."""
    stances = corpus.labels.stances or ()
    if corpus.row_counts[MISSING_LABEL_KEY] and NONE in stances and stances.index(NONE) not in corpus.train.labels:
        log.warning('  No row is labelled NONE. pandas reads "None" as missing, unless given keep_default_na=False.')
