"""The previous release as a baseline, extracted from the git history."""

import io
import subprocess
import tarfile
from pathlib import Path

RELEASE_VERSION = "0.3.0"
_RELEASE_COMMIT = "edde5e9"


def extract_release(directory: Path) -> dict[str, str]:
    """Extract the release into `directory`, and return the environment variables that make Python import it."""
    command = ["git", "archive", _RELEASE_COMMIT, "src", "conf"]
    archive_bytes = subprocess.run(command, check=True, capture_output=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive_bytes)) as archive:
        archive.extractall(directory, filter="data")
    (directory / "conf").rename(directory / "src" / "stancelab" / "conf")
    return {"PYTHONPATH": str(directory / "src")}
