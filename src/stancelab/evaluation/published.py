"""Published F_avg scores on the benchmarks, pooled and by target."""

# Du, Xu, He and Gui (IJCAI 2017), Tables 3 and 4. Table 4's per-target cells are unreliable, so they are omitted.
_PAPER_MODEL_NAMES = ("nbow", "lstm", "lstme", "tan")
PAPER_SCORES = {
    "semeval": dict(zip(_PAPER_MODEL_NAMES, (60.19, 63.21, 66.24, 68.79), strict=True)),
    "nlpcc": dict(zip(_PAPER_MODEL_NAMES, (62.53, 65.27, 68.12, 72.88), strict=True)),
}
PAPER_SCORES_BY_TARGET = {
    "semeval": {
        target: dict(zip(_PAPER_MODEL_NAMES, scores, strict=True))
        for target, scores in {
            "Atheism": (55.12, 58.18, 59.77, 59.33),
            "Climate Change is a Real Concern": (39.93, 40.05, 48.98, 53.59),
            "Feminist Movement": (50.21, 49.06, 52.04, 55.77),
            "Hillary Clinton": (55.98, 61.84, 56.89, 65.38),
            "Legalization of Abortion": (55.07, 51.03, 60.34, 63.72),
        }.items()
    }
}
SHARED_TASK_BEST_SCORES = {"semeval": 67.82, "nlpcc": 71.06, "semeval_b": 56.28, "nlpcc_b": 46.87}


def get_paper_score(dataset_name: str, run_name: str) -> float | None:
    """Return the paper's pooled score for a run named like `tan` or `tan-paper`, or None if it has none."""
    return PAPER_SCORES.get(dataset_name, {}).get(run_name.removesuffix("-paper"))


def get_paper_model_name(run_name: str) -> str:
    """Return the paper's model that a run is compared with: the one of the same name, or else TAN."""
    model_name = run_name.removesuffix("-paper")
    return model_name if model_name in _PAPER_MODEL_NAMES else "tan"
