"""Workloads timed inside their own process, excluding imports and loading: `timed.py NAME ARGUMENTS`.

Each `prepare_` function does the untimed setup and returns the function to time. The baselines use their libraries in
the conventional way.
"""

import csv
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

Workload = Callable[[], object]
GPU_BATCH_SIZE = 512


def _read_columns(path: str) -> tuple[list[str], list[str], list[str]]:
    """Return a file's texts, targets and labels."""
    with open(path, encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file, delimiter="," if path.endswith(".csv") else "\t"))
    return [row["Tweet"] for row in rows], [row["Target"] for row in rows], [row["Stance"] for row in rows]


def _get_torch_device(device: str) -> str:
    return "cuda" if device == "gpu" else "cpu"


def prepare_stancelab_predict(posts_path: str, run_directory: str, device: str) -> Workload:
    """Prepare prediction with a saved model."""
    from stancelab import StanceModel

    texts, targets, _ = _read_columns(posts_path)
    model = StanceModel.load(run_directory, device)
    # With at least ten posts, the warm-up is likely to load a cascade's fallback model too.
    warmup_count = min(50, max(10, len(texts) // 100))
    model.predict(texts[:warmup_count], targets[:warmup_count])
    return lambda: model.predict(texts, targets)


def prepare_textbook_predict(posts_path: str, dataset_name: str, device: str) -> Workload:
    """Prepare tokenization and prediction with an untrained textbook TAN."""
    import torch

    from benchmarks.textbook_tan import CORPORA, Tan, batches

    texts, _, _ = _read_columns(posts_path)
    tokenize = CORPORA[dataset_name][2]
    words = dict.fromkeys(word for text in texts for word in tokenize(text))
    vocabulary = {word: token_id for token_id, word in enumerate(words, 1)}
    model = Tan(len(vocabulary) + 1, torch.tensor([1, 2])).to(_get_torch_device(device)).eval()

    @torch.inference_mode()
    def predict_texts(texts: list[str]) -> None:
        examples = [(torch.tensor([vocabulary[word] for word in tokenize(text)]), 0) for text in texts]
        for token_ids, _ in batches(examples):
            model(token_ids.to(model.device)).cpu()

    predict_texts(texts[:50])
    return lambda: predict_texts(texts)


def prepare_stancelab_zero_shot(posts_path: str, language: str, device: str, encoder: str = "nli") -> Workload:
    """Prepare zero-shot prediction with `StanceModel`."""
    from stancelab import StanceModel
    from stancelab.utils.runtime import retain_freed_memory

    retain_freed_memory()
    texts, targets, _ = _read_columns(posts_path)
    model = StanceModel.zero_shot(encoder, language, device)
    # The warm-up has enough tokens for the int8 backend to pack its weights.
    warmup_count = 10 if device == "cpu" else GPU_BATCH_SIZE
    model.predict(texts[:warmup_count], targets[:warmup_count])
    return lambda: model.predict(texts, targets)


def prepare_transformers_pipeline(posts_path: str, encoder: str, device: str) -> Workload:
    """Prepare transformers' zero-shot pipeline."""
    import torch
    from transformers import pipeline

    texts, targets, _ = _read_columns(posts_path)
    classifier = pipeline("zero-shot-classification", encoder, dtype=torch.float32, device=_get_torch_device(device))
    candidate_labels = ["in favor of", "against", "neutral about"]

    def classify_posts() -> None:
        for target in dict.fromkeys(targets):
            target_texts = [text for text, row_target in zip(texts, targets, strict=True) if row_target == target]
            classifier(target_texts, candidate_labels, hypothesis_template=f"I am {{}} {target}.", batch_size=16)

    return classify_posts


def prepare_transformers_finetuning(posts_path: str, encoder: str, device: str) -> Workload:
    """Prepare one epoch of AdamW on the layers that `model=finetuned` trains, in shuffled batches of the same size."""
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    texts, targets, labels = _read_columns(posts_path)
    tokenizer = AutoTokenizer.from_pretrained(encoder)
    model = AutoModelForSequenceClassification.from_pretrained(encoder, dtype=torch.float32)
    model.to(_get_torch_device(device)).train()
    model.base_model.requires_grad_(False)
    model.base_model.encoder.layer[-8:].requires_grad_(True)
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], 6e-5)
    hypotheses = [f"I am in favor of {target}." for target in targets]
    rows = list(zip(texts, hypotheses, map(["FAVOR", "NONE", "AGAINST"].index, labels), strict=True))

    def train_epoch() -> None:
        for batch_texts, batch_hypotheses, batch_labels in torch.utils.data.DataLoader(rows, 8, shuffle=True):
            inputs = tokenizer(batch_texts, batch_hypotheses, padding=True, return_tensors="pt").to(model.device)
            model(**inputs, labels=batch_labels.to(model.device)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return train_epoch


def prepare_transformers_fp16(posts_path: str, encoder: str) -> Workload:
    """Prepare to tokenize all pairs in one call, and classify them on the GPU in batches sorted by length."""
    import numpy as np
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    texts, targets, _ = _read_columns(posts_path)
    tokenizer = AutoTokenizer.from_pretrained(encoder)
    model = AutoModelForSequenceClassification.from_pretrained(encoder, dtype=torch.float16).cuda().eval()

    @torch.inference_mode()
    def classify_posts(post_count: int) -> None:
        hypotheses = [f"I am in favor of {target}." for target in targets[:post_count]]
        encodings = tokenizer(texts[:post_count], hypotheses, truncation=True, max_length=512)
        token_ids = sorted(encodings["input_ids"], key=len)
        logits = []
        for start in range(0, post_count, GPU_BATCH_SIZE):
            batch = tokenizer.pad({"input_ids": token_ids[start : start + GPU_BATCH_SIZE]})
            tensors = {name: torch.from_numpy(np.array(values)).cuda() for name, values in batch.items()}
            logits.append(model(**tensors).logits)
        torch.cat(logits).cpu()

    classify_posts(GPU_BATCH_SIZE)
    return lambda: classify_posts(len(texts))


def prepare_onnx_export() -> Workload:
    """Prepare the ONNX export of the large English encoder."""
    from benchmarks.runtimes import export_onnx_model

    return export_onnx_model


def prepare_runtime_features(posts_path: str, runtime_name: str) -> Workload:
    """Prepare tokenization and inference with the ONNX export, in one of `RUNTIME_LOADERS`."""
    from benchmarks.runtimes import RUNTIME_LOADERS, build_batches

    texts, targets, _ = _read_columns(posts_path)
    run_inference = RUNTIME_LOADERS[runtime_name]()

    def compute_features(post_count: int) -> None:
        for batch in build_batches(texts[:post_count], targets[:post_count]):
            run_inference(batch)

    compute_features(2)
    return lambda: compute_features(len(texts))


def prepare_stancelab_svm(posts_path: str) -> Workload:
    """Prepare to cross-validate stancelab's SVM and predict every post."""
    from stancelab import train

    # Imported here to exclude scikit-learn's import from the timing.
    from stancelab.models.svm import learner  # noqa: F401

    return lambda: train(posts_path, posts_path, model="svm", settings={"model.c": 1})


def prepare_sklearn_svm(posts_path: str) -> Workload:
    """Prepare to fit five folds for each target, and predict every post with each fold's model."""
    import numpy as np
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.model_selection import cross_validate
    from sklearn.pipeline import make_pipeline, make_union
    from sklearn.svm import LinearSVC

    texts, targets, labels = (np.array(column, object) for column in _read_columns(posts_path))
    word_vectorizer = TfidfVectorizer(ngram_range=(1, 3))
    character_vectorizer = TfidfVectorizer(analyzer="char", ngram_range=(2, 5))
    pipeline = make_pipeline(make_union(word_vectorizer, character_vectorizer), LinearSVC())

    def cross_validate_targets() -> None:
        for target in set(targets):
            target_mask = targets == target
            result = cross_validate(pipeline, texts[target_mask], labels[target_mask], return_estimator=True)
            for estimator in result["estimator"]:
                estimator.decision_function(texts[target_mask])

    return cross_validate_targets


def prepare_stancelab_vectors(vectors_path: str) -> Workload:
    """Prepare to read a word2vec text file with stancelab."""
    from stancelab.embeddings.readers import read_vectors

    return lambda: read_vectors(Path(vectors_path))


def prepare_gensim_vectors(vectors_path: str) -> Workload:
    """Prepare to read a word2vec text file with gensim."""
    from gensim.models import KeyedVectors

    return lambda: KeyedVectors.load_word2vec_format(vectors_path)


# By command-line name.
WORKLOADS: dict[str, Callable[..., Workload]] = {
    "stancelab_predict": prepare_stancelab_predict,
    "textbook_predict": prepare_textbook_predict,
    "stancelab_zero_shot": prepare_stancelab_zero_shot,
    "transformers_pipeline": prepare_transformers_pipeline,
    "transformers_finetuning": prepare_transformers_finetuning,
    "transformers_fp16": prepare_transformers_fp16,
    "export_onnx": prepare_onnx_export,
    "runtime_features": prepare_runtime_features,
    "stancelab_svm": prepare_stancelab_svm,
    "sklearn_svm": prepare_sklearn_svm,
    "stancelab_vectors": prepare_stancelab_vectors,
    "gensim_vectors": prepare_gensim_vectors,
}

if __name__ == "__main__":
    run_workload = WORKLOADS[sys.argv[1]](*sys.argv[2:])
    start_time = time.perf_counter()
    run_workload()
    print(json.dumps({"seconds": time.perf_counter() - start_time}))
