"""Time stancelab and its baselines alternately. Keep the machine otherwise idle."""

import argparse
import os
import tempfile
import traceback
from pathlib import Path

from benchmarks import (
    core_cases,
    encoder_cases,
    estimate_cases,
    input_cases,
    latency_cases,
    scaling_cases,
    server_cases,
)
from benchmarks.context import BenchmarkContext
from benchmarks.measure import TABLE_HEADER

CASES = {
    **latency_cases.CASES,
    **encoder_cases.CASES,
    **server_cases.CASES,
    **input_cases.CASES,
    **scaling_cases.CASES,
    **core_cases.CASES,
    **estimate_cases.CASES,
}
AVX2_ENVIRONMENT = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma",
}

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("cases", nargs="*", help=f"default: all of {', '.join(CASES)}")
parser.add_argument("--repeats", type=int, default=1)
parser.add_argument("--device", choices=("cpu", "gpu"), default="cpu")
parser.add_argument("--avx2", action="store_true", help="restrict the libraries to AVX2, as on a CPU without bf16")
parser.add_argument("--scale", type=float, default=1, help="multiplies the size of the cases that support it")
parser.add_argument("--encoder-directory", type=Path, help="for gpu_encoders: has one subdirectory per encoder name")
arguments = parser.parse_args()
if unknown_cases := set(arguments.cases) - set(CASES):
    parser.error(f"unknown cases: {', '.join(unknown_cases)}")
if arguments.avx2:
    os.environ.update(AVX2_ENVIRONMENT)

print(TABLE_HEADER, flush=True)
failed_case_names = []
for case_name in arguments.cases or CASES:
    with tempfile.TemporaryDirectory() as directory:
        context = BenchmarkContext(
            Path(directory), arguments.repeats, arguments.device, arguments.scale, arguments.encoder_directory
        )
        try:
            CASES[case_name](context)
        except Exception:
            # A whole run takes hours, so the other cases continue.
            traceback.print_exc()
            failed_case_names.append(case_name)
if failed_case_names:
    raise SystemExit(f"These cases failed: {', '.join(failed_case_names)}")
