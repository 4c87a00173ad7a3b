"""Process-wide state: the setup of a command-line process, its cores, its memory and its import path."""

import atexit
import ctypes
import gc
import io
import logging
import os
import platform
import shlex
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from tqdm import tqdm

from stancelab.errors import escape_control_characters
from stancelab.utils.console import log

# Parameter numbers of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
# Above the number of long-lived objects that a command's imports create, which a collection would scan in vain.
_GC_ALLOCATION_THRESHOLD = 500_000
# The variables that locate a job's data, caches, libraries and logger. API keys are excluded: job scripts are saved.
_JOB_ENVIRONMENT_VARIABLES = (
    "STANCELAB_DATA",
    "STANCELAB_CACHE",
    "XDG_CACHE_HOME",
    "GENSIM_DATA_DIR",
    "NUMBA_CACHE_DIR",
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_HUB_OFFLINE",
    "WANDB_MODE",
    "WANDB_PROJECT",
    "WANDB_ENTITY",
    "PYTHONPATH",
    "LD_LIBRARY_PATH",
    "SSL_CERT_FILE",
)

# Guards process-wide state: torch's random state and thread count, and Hydra's singletons.
GLOBAL_STATE_LOCK = threading.RLock()
_is_cli_process = False


class _TqdmLogHandler(logging.Handler):
    """A handler that writes to standard error without corrupting an active progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(escape_control_characters(record.getMessage()), file=sys.stderr)


def configure_cli_process() -> None:
    """Set up logging, warnings, garbage collection and the allocator for a command, or for a job that one launched.

    The Python API never calls this, so a user's own program keeps its settings.
    """
    global _is_cli_process
    if not _is_cli_process:
        atexit.register(_skip_final_garbage_collection)
    _is_cli_process = True
    gc.set_threshold(_GC_ALLOCATION_THRESHOLD)
    retain_freed_memory()

    log.handlers = [_TqdmLogHandler()]
    log.propagate = False
    log.setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # The terminal's encoding may not cover a table's characters.
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    # W&B reports its own errors to a third party unless told not to, even offline.
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")


def is_cli_process() -> bool:
    """Return whether `configure_cli_process` was called."""
    return _is_cli_process


def _skip_final_garbage_collection() -> None:
    # Triton, which comes with PyTorch's CUDA build, prints every object of its own that is still alive at exit.
    if "triton" not in sys.modules:
        gc.freeze()


@cache
def _count_physical_cores() -> int:
    from joblib import cpu_count

    return int(cpu_count(only_physical_cores=True))


def get_cpu_count() -> int:
    """Return the number of cores to use: $OMP_NUM_THREADS, which launchers set per job, or all physical cores."""
    thread_limit = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(thread_limit)) if thread_limit.isdecimal() else _count_physical_cores()


def retain_freed_memory() -> None:
    """Stop glibc from returning each freed tensor to the OS. The resulting page faults take a third of an LSTM step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def release_freed_memory() -> None:
    """Collect garbage and return free heap memory to the OS. Call it after deleting a large object, like an encoder."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL("libc.so.6").malloc_trim(0)


@contextmanager
def allow_imports_from_working_directory() -> Iterator[None]:
    """Append the working directory to `sys.path` in the block, so that users' modules import but shadow no others."""
    working_directory = os.getcwd()
    is_new_entry = working_directory not in sys.path
    if is_new_entry:
        sys.path.append(working_directory)
    try:
        yield
    finally:
        # A command-line process keeps the entry for the workers that it spawns later.
        if is_new_entry and not _is_cli_process:
            sys.path.remove(working_directory)


def get_slurm_setup_commands() -> list[str]:
    """Return shell commands that give a Slurm job this process's settings, even where sbatch exports nothing."""
    exports = [
        f"export {name}={shlex.quote(os.environ[name])}" for name in _JOB_ENVIRONMENT_VARIABLES if name in os.environ
    ]
    # Otherwise srun inherits a site's --export=NONE, and drops them again.
    return [*exports, "export SLURM_EXPORT_ENV=ALL"]
