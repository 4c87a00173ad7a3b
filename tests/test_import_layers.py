"""The import graph follows the layers of docs/architecture.md."""

import ast
from graphlib import TopologicalSorter

import pytest

from tests.helpers import REPOSITORY_ROOT

PACKAGE_DIRECTORY = REPOSITORY_ROOT / "src" / "stancelab"
# Packages on the same line may import each other, provided that their modules form no cycle.
LAYERS_TOP_DOWN = """
    __main__ cli commands api sklearn
    server
    report
    study
    experiment
    training
    models
    lightning
    configuration
    inference
    nets embeddings
    encoders
    kernels
    evaluation
    datasets
    tables text
    core
    utils errors
"""
TRAINING_LIBRARIES = {"pytorch_lightning", "torchmetrics", "hydra", "omegaconf", "wandb"}


def get_layer_index(module):
    """Return the index of the line of `LAYERS_TOP_DOWN` that lists the top-level package of `module`."""
    package = module.partition(".")[0]
    (layer_index,) = [index for index, line in enumerate(LAYERS_TOP_DOWN.splitlines()) if package in line.split()]
    return layer_index


def find_imported_names(path):
    """Return the dotted names that a source file imports, including those imported inside functions."""
    names = set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names.add(node.module)
            names.update(f"{node.module}.{alias.name}" for alias in node.names)
    return names


@pytest.fixture(scope="module")
def imported_names_by_module():
    """The names that each module imports. Modules are named without the prefix `stancelab.`."""
    names_by_module = {}
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        module = ".".join(path.relative_to(PACKAGE_DIRECTORY).with_suffix("").parts)
        if module != "__init__":
            names_by_module[module.removesuffix(".__init__")] = find_imported_names(path)
    return names_by_module


@pytest.fixture(scope="module")
def import_graph(imported_names_by_module):
    """The modules of the package that each module imports directly."""
    graph = {}
    for module, names in imported_names_by_module.items():
        graph[module] = {dependency for dependency in imported_names_by_module if f"stancelab.{dependency}" in names}
    assert "kernels.lstm_cell" in graph["kernels.lstm_scan"]
    return graph


@pytest.fixture(scope="module")
def find_transitive_libraries(imported_names_by_module, import_graph):
    """A function that returns the top-level libraries that some modules import, directly or indirectly."""

    def find_libraries(modules):
        libraries = set()
        visited_modules = set()
        pending_modules = list(modules)
        while pending_modules:
            module = pending_modules.pop()
            if module in visited_modules:
                continue
            visited_modules.add(module)
            libraries.update(name.partition(".")[0] for name in imported_names_by_module[module])
            pending_modules += import_graph[module]
            if parent_package := module.rpartition(".")[0]:
                pending_modules.append(parent_package)
        return libraries

    return find_libraries


def test_imports_never_point_to_a_higher_layer(import_graph):
    for module, dependencies in import_graph.items():
        layer_index = get_layer_index(module)
        assert [dependency for dependency in dependencies if get_layer_index(dependency) < layer_index] == [], module


def test_imports_form_no_cycle(import_graph):
    # The sorter raises CycleError for a cycle.
    assert set(TopologicalSorter(import_graph).static_order()) == set(import_graph)


def test_general_code_imports_no_model_kind(import_graph):
    for module, dependencies in import_graph.items():
        if not module.startswith("models."):
            assert [dependency for dependency in dependencies if dependency.startswith("models.")] == [], module


def test_prediction_imports_no_training_library(import_graph, find_transitive_libraries):
    predictor_modules = [name for name in import_graph if name.startswith("models.") and name.endswith(".predictor")]
    assert "models.word_net.predictor" in predictor_modules
    libraries = find_transitive_libraries(["commands.predict", "inference.stance_model", *predictor_modules])
    assert libraries & TRAINING_LIBRARIES == set()


def test_word_net_learner_imports_lightning(find_transitive_libraries):
    assert "pytorch_lightning" in find_transitive_libraries(["models.word_net.learner"])


def test_core_imports_no_torch(import_graph, find_transitive_libraries):
    core_modules = [module for module in import_graph if module.startswith("core.")]
    assert "core.posts" in core_modules
    assert "torch" not in find_transitive_libraries(core_modules)


def test_score_command_imports_no_torch(find_transitive_libraries):
    assert "torch" not in find_transitive_libraries(["commands.score"])
