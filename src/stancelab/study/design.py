"""The sampling design, and its serialization in the `record` cell of each drawn post.

Every record holds the whole design, so that any subset of a workbook's rows can be checked against it.
"""

import zlib
from dataclasses import dataclass, field
from urllib.parse import quote, unquote

from stancelab.errors import StanceError

MAX_SAMPLE_SIZE = 100_000
MAX_CODER_COUNT = 100
DEFAULT_OVERLAP = 100

# Values of the `draw` column.
RANDOM_DRAW = "random"
STRATIFIED_DRAW = "stratified"
MODEL_DRAW = "model"
# A user writes this one to declare a sample random although the checks reject it.
ASSUMED_RANDOM_DRAW = "assume random"
ASSUME_RANDOM_ADVICE = f"If they are a random sample all the same, write {ASSUMED_RANDOM_DRAW!r} in a column draw."

# The coder number of a post that all coders get.
ALL_CODERS = 0
RECORD_PREFIX = "v3/"
# Between the records of a post that several samples drew.
RECORD_SEPARATOR = "; "


@dataclass(frozen=True)
class Assignment:
    """How the posts of a sample are divided among the coders."""

    sample_size: int
    coder_count: int
    # The number of posts that all coders get. They are spread evenly over the sample's order.
    overlap: int

    @classmethod
    def from_arguments(cls, sample_size: int, coder_count: int, overlap: int | None) -> "Assignment":
        """Validate the options of `sample`, and fill in the default overlap."""
        if not 1 <= sample_size <= MAX_SAMPLE_SIZE:
            raise StanceError(f"n must be between 1 and {MAX_SAMPLE_SIZE:,}, got {sample_size:,}.")
        if not 1 <= coder_count <= MAX_CODER_COUNT:
            raise StanceError(f"coders must be between 1 and {MAX_CODER_COUNT}, got {coder_count:,}.")
        if overlap is None:
            overlap = min(DEFAULT_OVERLAP, sample_size) if coder_count > 1 else 0
        if not 0 <= overlap <= sample_size:
            raise StanceError(f"overlap must be between 0 and n={sample_size:,}, got {overlap:,}.")
        if overlap and coder_count == 1:
            raise StanceError(f"overlap={overlap:,} needs several coders. Add --coders 2.")
        return cls(int(sample_size), int(coder_count), int(overlap))

    def resize(self, sample_size: int) -> "Assignment":
        """Return the assignment for the `sample_size` posts that the table could supply."""
        if not self.overlap and sample_size < self.coder_count:
            raise StanceError(f"There are only {sample_size} posts for {self.coder_count} coders.")
        return Assignment(sample_size, self.coder_count, min(self.overlap, sample_size))

    def get_assigned_coder_number(self, draw_index: int) -> int:
        """Return the number, from 1, of the only coder who gets this post, or ALL_CODERS."""
        preceding_shared_count = draw_index * self.overlap // self.sample_size
        if (draw_index + 1) * self.overlap // self.sample_size > preceding_shared_count:
            return ALL_CODERS
        return (draw_index - preceding_shared_count) % self.coder_count + 1

    def get_coder_numbers(self, draw_index: int) -> list[int]:
        """Return the numbers, from 1, of the coders who get this post."""
        coder_number = self.get_assigned_coder_number(draw_index)
        return list(range(1, self.coder_count + 1)) if coder_number == ALL_CODERS else [coder_number]


@dataclass(frozen=True)
class SamplingDesign:
    """What all posts of one sample have in common."""

    # Derived from the seed and the population. Of two samples with one salt, the smaller is part of the larger.
    salt: int
    assignment: Assignment
    # The argument of --stratify, or "".
    stratify: str


@dataclass(frozen=True)
class SamplingFrame:
    """The posts about one target, as they were when the sample was drawn."""

    target_hash: int
    row_count: int
    # A hash of the posts and their strata that does not depend on their order.
    fingerprint: int
    sample_size: int


@dataclass(frozen=True)
class Stratum:
    """A set of rows with one sampling rate. An unstratified sample has one stratum."""

    name_hash: int
    # A post was drawn if and only if its sort key was below this.
    sort_key_cutoff: float
    # The inclusion probability of a post that has no duplicates.
    sampling_rate: float


@dataclass(frozen=True)
class DrawRecord:
    """One drawn post, with the design that drew it."""

    design: SamplingDesign
    frame: SamplingFrame
    stratum: Stratum
    post_hash: int
    inclusion_probability: float
    # The post's position, from 0, in the order in which coders get the posts.
    draw_index: int
    # The number of the workbook that holds this record, or ALL_CODERS in a merged file.
    coder_number: int = field(default=ALL_CODERS, compare=False)


def _compute_checksum(body: str) -> str:
    return f"{zlib.crc32(body.encode(errors='replace')):08x}"


def format_record(record: DrawRecord) -> str:
    """Return the text of a `record` cell. It starts with a letter, so that no spreadsheet converts it."""
    design = record.design
    fields = [
        f"{design.salt:x}",
        design.assignment.sample_size,
        design.assignment.coder_count,
        design.assignment.overlap,
        quote(design.stratify, safe=":", errors="replace"),
        f"{record.frame.target_hash:x}",
        record.frame.row_count,
        f"{record.frame.fingerprint:x}",
        record.frame.sample_size,
        f"{record.stratum.name_hash:x}",
        record.stratum.sort_key_cutoff,
        record.stratum.sampling_rate,
        f"{record.post_hash:x}",
        record.inclusion_probability,
        record.draw_index,
        record.coder_number,
    ]
    body = RECORD_PREFIX + "/".join(map(str, fields))
    return f"{body}/{_compute_checksum(body)}"


def parse_sampling_record(text: str) -> DrawRecord:
    """Read what `format_record` wrote.

    Raises:
        ValueError: The text was edited.
    """
    body, _, checksum = text.rpartition("/")
    fields = body.removeprefix(RECORD_PREFIX).split("/")
    if checksum != _compute_checksum(body) or len(fields) != 16:
        raise ValueError(f"The checksum of the record {text!r} does not match.")
    assignment = Assignment(int(fields[1]), int(fields[2]), int(fields[3]))
    return DrawRecord(
        design=SamplingDesign(int(fields[0], 16), assignment, unquote(fields[4])),
        frame=SamplingFrame(int(fields[5], 16), int(fields[6]), int(fields[7], 16), int(fields[8])),
        stratum=Stratum(int(fields[9], 16), float(fields[10]), float(fields[11])),
        post_hash=int(fields[12], 16),
        inclusion_probability=float(fields[13]),
        draw_index=int(fields[14]),
        coder_number=int(fields[15]),
    )
