"""The large English encoder's standard ONNX export, in ONNX Runtime and OpenVINO.

`python -m benchmarks.runtimes` prints each runtime's int8 quantization error relative to fp32, and stancelab's.
"""

import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from stancelab.encoders.hub import EncoderSource, find_encoder

# Blocks the import of the module that would send usage telemetry.
sys.modules["openvino_telemetry"] = None

ONNX_PATH = Path("multirun/bench/onnx/large.onnx")
Batch = dict[str, np.ndarray]
# Returns the model's outputs, of which the first is the last hidden state.
InferenceFunction = Callable[[Batch], Any]


def find_large_encoder() -> EncoderSource:
    """Return the large English encoder. It may download config.json, so it must not be called at import."""
    return find_encoder("nli", "en")


def export_onnx_model() -> None:
    """Export the large English encoder to `ONNX_PATH`, unless that file exists."""
    import torch
    from transformers import AutoModel

    class HiddenStateModel(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = AutoModel.from_pretrained(find_large_encoder().path, dtype=torch.float32)

        def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
            return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state

    if ONNX_PATH.exists():
        return
    ONNX_PATH.parent.mkdir(parents=True, exist_ok=True)
    input_names = ["input_ids", "attention_mask"]
    example_input = torch.ones(2, 8, dtype=torch.long)
    torch.onnx.export(
        HiddenStateModel().eval(),
        (example_input, example_input),
        ONNX_PATH,
        input_names=input_names,
        dynamic_axes={name: {0: "posts", 1: "tokens"} for name in input_names},
        dynamo=False,
    )


def load_onnx_runtime(model_path: Path = ONNX_PATH) -> InferenceFunction:
    """Load a model in ONNX Runtime."""
    import onnxruntime

    return partial(onnxruntime.InferenceSession(model_path).run, None)


def load_openvino(model: Any = ONNX_PATH) -> InferenceFunction:
    """Compile a model in OpenVINO, which uses bf16 if the CPU supports it."""
    import openvino

    config = {}
    if os.environ.get("ONEDNN_MAX_CPU_ISA") == "AVX2":
        # When restricted to AVX2, OpenVINO would still select bf16, and fail.
        config["INFERENCE_PRECISION_HINT"] = "f32"
    return openvino.Core().compile_model(model, "CPU", config)


RUNTIME_LOADERS = {"ONNX Runtime": load_onnx_runtime, "OpenVINO": load_openvino}


@cache
def _load_tokenizer() -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(find_large_encoder().path)


def _build_hypotheses(targets: Sequence[str]) -> list[str]:
    return [f"I am in favor of {target}." for target in targets]


def build_batches(texts: list[str], targets: list[str], batch_size: int = 16) -> list[Batch]:
    """Tokenize (text, hypothesis) pairs, and return them as padded batches sorted by length."""
    tokenizer = _load_tokenizer()
    token_ids = sorted(tokenizer(texts, _build_hypotheses(targets))["input_ids"], key=len)
    return [
        dict(tokenizer.pad({"input_ids": token_ids[start : start + batch_size]}, return_tensors="np"))
        for start in range(0, len(token_ids), batch_size)
    ]


def _load_int8_onnx_runtime(directory: Path) -> InferenceFunction:
    from onnxruntime.quantization import quantize_dynamic

    int8_path = directory / "int8.onnx"
    quantize_dynamic(ONNX_PATH, int8_path, per_channel=True, reduce_range=True, op_types_to_quantize=["MatMul"])
    return load_onnx_runtime(int8_path)


def _load_int8_openvino(calibration_batches: list[Batch]) -> InferenceFunction:
    import nncf
    import openvino

    advanced_parameters = nncf.AdvancedQuantizationParameters(
        smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(matmul=0.7), overflow_fix=nncf.OverflowFix.ENABLE
    )
    quantized_model = nncf.quantize(
        openvino.Core().read_model(ONNX_PATH),
        nncf.Dataset(calibration_batches),
        subset_size=len(calibration_batches),
        model_type=nncf.ModelType.TRANSFORMER,
        advanced_parameters=advanced_parameters,
    )
    return load_openvino(quantized_model)


def _format_relative_error(features: np.ndarray, fp32_features: np.ndarray) -> str:
    """Format the error of the centred features, relative to the variation between posts."""
    centred_features = features - features.mean(0, float)
    centred_fp32_features = fp32_features - fp32_features.mean(0, float)
    return f"{np.linalg.norm(centred_features - centred_fp32_features) / np.linalg.norm(centred_fp32_features):.0%}"


def print_quantization_errors(directory: Path) -> None:
    """Print each int8 model's error in the mean-pooled last hidden state."""
    from benchmarks.inputs import load_posts
    from stancelab.encoders.encoder import Encoder, Pooling
    from stancelab.encoders.features import FeatureExtractor

    posts = load_posts("semeval")
    posts = posts.select_rows(np.random.default_rng(0).permutation(len(posts)))
    texts = posts.texts[:64]
    targets = posts.targets[:64]
    calibration_batches = build_batches(posts.texts[64:96], posts.targets[64:96], 1)

    def compute_runtime_features(run_inference: InferenceFunction) -> np.ndarray:
        batch_features = []
        for batch in build_batches(texts, targets):
            mask = batch["attention_mask"][..., None]
            batch_features.append((run_inference(batch)[0] * mask).sum(1) / mask.sum(1))
        return np.concatenate(batch_features)

    def compute_stancelab_features(precision: str) -> np.ndarray:
        encoder = Encoder.from_source(find_large_encoder(), precision=precision)
        return FeatureExtractor(encoder, Pooling(((encoder.source.layer_count,),)))(texts, _build_hypotheses(targets))

    fp32_features = compute_runtime_features(load_onnx_runtime())
    stancelab_error = _format_relative_error(compute_stancelab_features("auto"), compute_stancelab_features("fp32"))
    print("stancelab:", stancelab_error, flush=True)
    onnx_runtime_features = compute_runtime_features(_load_int8_onnx_runtime(directory))
    print("ONNX Runtime, dynamic:", _format_relative_error(onnx_runtime_features, fp32_features), flush=True)
    openvino_features = compute_runtime_features(_load_int8_openvino(calibration_batches))
    print("OpenVINO, SmoothQuant:", _format_relative_error(openvino_features, fp32_features))


if __name__ == "__main__":
    export_onnx_model()
    with tempfile.TemporaryDirectory() as temporary_directory:
        print_quantization_errors(Path(temporary_directory))
