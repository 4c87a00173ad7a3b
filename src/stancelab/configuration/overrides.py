"""Preprocessing of command-line overrides: quoting of paths and names for Hydra's grammar, and sweep defaults."""

import os
import re
from collections.abc import Iterable, Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString

from stancelab.configuration.compose import compose_config
from stancelab.configuration.schema import get_model_unquoted_string_keys
from stancelab.errors import StanceError

_FREE_TEXT_KEY_PATTERN = re.compile(
    r"\+*(name|data\.(train|dev|test|unlabelled|corrections|codebook|targets?|\w+_targets|labels|sheet|columns\.\w+)"
    r"|embeddings\.(path|encoder)|logger\.(project|entity)|hydra\.(run|sweep)\.dir)"
    r"|hydra\.sweeper\.storage"
)
_LIST_KEY_PATTERN = re.compile(r"\+*data\.(train|dev|test|unlabelled|corrections|targets|\w+_targets)")
# A sweep over `model.net` compares models, like one over `model`.
_HYPERPARAMETER_KEY_PATTERN = re.compile(
    r"\+*(model\.(?!(net|name)$)|embeddings\.|optimizer|scheduler|callbacks|trainer\.(?!workers|accelerator))"
)
_GPU_TRAINER_OVERRIDE_PATTERN = re.compile(r"\+*trainer(\.accelerator)?=.*\b(gpu|cuda)\b")
_SLURM_OVERRIDES = {"launcher=slurm", "hydra/launcher=submitit_slurm"}
_GPU_RESOURCE_OVERRIDE_PATTERN = re.compile(r"\+*hydra\.launcher\..*(gpus|gres)")
_ADDED_KEY_PATTERN = re.compile(r"\+\w[\w.]*\.\w+|\w[\w.]*\._target_")
_QUOTED_VALUES_PATTERN = re.compile(r"""(['"])(?:\\.|(?!\1).)*\1(?:,\1(?:(?!\1).)*\1)*""")
# A list item, with the comma or the brackets after it.
_LIST_ITEM_PATTERN = re.compile(
    r"""\s*(?:(?P<single_quoted>'(?:\\.|[^'\\])*')|"(?P<double_quoted>(?:""|[^"])*)"|(?P<unquoted>.*?))"""
    r"\s*(?P<separator>\],\[|,|\]\Z)",
    re.DOTALL,
)
# Matches a list item that would be parsed as another value without quotes.
_LIST_SYNTAX_PATTERN = re.compile(r"""[,\[\]]|^[\s'"]|\s$""")
_URL_WITH_CREDENTIALS_OVERRIDE_PATTERN = re.compile(r"\+*model\..*://.*[@?#;]")
# The config groups whose set of keys depends on the group's choice, and on the choice of `experiment`.
_VARIABLE_KEY_GROUPS = ("model", "data", "embeddings")


def _quote_value(value: str, interpolate: bool = False) -> str:
    """Return `value` as a quoted string of Hydra's grammar. Unless `interpolate` is true, `${` is escaped."""
    if not interpolate:
        value = re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    return QuotedString(value, Quote.single).with_quotes()


def _quote_list_item(match: re.Match[str]) -> str:
    if match["single_quoted"]:
        return match["single_quoted"] + match["separator"]
    item = match["unquoted"] or (match["double_quoted"] or "").replace('""', '"')
    return (_quote_value(item) if item else "") + match["separator"]


def _quote_lists(value: str) -> str:
    """Quote each item of the list `[a,b]`, or of the sweep over lists `[a,b],[c,d]`.

    An item `"a,b"` is one value. An item in single quotes is already in Hydra's grammar, and is not changed.
    """
    return "[" + _LIST_ITEM_PATTERN.sub(_quote_list_item, value[1:])


def format_list_value(items: Iterable[str]) -> str:
    """Return the command-line value that `escape_override` and Hydra parse as the list of `items`."""
    formatted_items = (_quote_value(item) if _LIST_SYNTAX_PATTERN.search(item) else item for item in items)
    return f"[{','.join(formatted_items)}]"


def _is_free_text_key(key: str) -> bool:
    section, _, name = key.lstrip("+").partition(".")
    return bool(_FREE_TEXT_KEY_PATTERN.fullmatch(key)) or (
        section == "model" and name in get_model_unquoted_string_keys()
    )


def escape_override(argument: str, is_multirun: bool) -> str:
    """Return a command-line `argument` in Hydra's override grammar, with a free-text value such as a path quoted."""
    key, separator, value = argument.partition("=")
    if not separator or key.startswith("-"):
        return argument
    if _ADDED_KEY_PATTERN.fullmatch(key):
        key = f"++{key.lstrip('+')}"  # With ++, Hydra accepts the key whether or not it exists.
        argument = f"{key}={value}"
    if not _is_free_text_key(key):
        # W&B agents format a null value as Python's None.
        return f"{key}=null" if value == "None" else argument
    if value in ("null", "") or _QUOTED_VALUES_PATTERN.fullmatch(value):
        return argument
    if is_multirun and key == "hydra.run.dir":
        raise StanceError(f"hydra.run.dir={value} does not apply to a sweep. Set hydra.sweep.dir instead.")
    if key.startswith("hydra."):
        return f"{key}={_quote_value(os.path.expanduser(value), interpolate='}' in value)}"
    is_existing_path = os.path.exists(os.path.expanduser(value))
    if _LIST_KEY_PATTERN.fullmatch(key) and value.startswith("[") and value.endswith("]") and not is_existing_path:
        return f"{key}={_quote_lists(value)}"
    # In a sweep, a comma separates values, except in labels, a target or an existing path.
    is_single_value = not is_multirun or key.endswith((".labels", ".target", ".label")) or is_existing_path
    values = [value] if is_single_value else value.split(",")
    return f"{key}={','.join(map(_quote_value, values))}"


def _get_sweep_defaults(overrides: Sequence[str], swept_keys: set[str]) -> dict[str, str]:
    """Return the values that a sweep's `overrides` imply for other keys."""
    defaults = {}
    uses_optuna = "hydra/sweeper=optuna" in overrides
    # A hyperparameter search maximizes the cross-validated score, and must not score the test set.
    if uses_optuna or any(map(_HYPERPARAMETER_KEY_PATTERN.match, swept_keys)):
        defaults["score_test"] = "false"
    if uses_optuna:
        defaults["hydra.sweeper.direction"] = "maximize"
    # A stored study does not replay its trials, so with a fixed seed each command would sample the same ones again.
    if any(override.startswith("hydra.sweeper.storage=") and not override.endswith("=null") for override in overrides):
        defaults["hydra.sweeper.sampler.seed"] = "null"
    uses_slurm = not _SLURM_OVERRIDES.isdisjoint(overrides)
    uses_gpu = any(map(_GPU_TRAINER_OVERRIDE_PATTERN.match, overrides))
    requests_gpus = any(map(_GPU_RESOURCE_OVERRIDE_PATTERN.match, overrides))
    if uses_slurm and uses_gpu and not requests_gpus:
        defaults["hydra.launcher.gpus_per_node"] = "1"
    return defaults


def _get_first_job_choices(override_by_argument: dict[str, Override]) -> list[str]:
    """Return the group choices that determine the config keys of a sweep's first job."""
    choices = []
    for argument, override in override_by_argument.items():
        if override.key_or_group not in (*_VARIABLE_KEY_GROUPS, "experiment"):
            continue
        if override.is_sweep_override():
            choices.append(f"{override.key_or_group}={next(override.sweep_string_iterator())}")
        else:
            choices.append(argument)
    return choices


def expand_sweep_arguments(arguments: Sequence[str]) -> list[str]:
    """Return the command line of a multirun: the defaults that its swept keys imply, followed by `arguments`."""
    overrides = [argument for argument in arguments if "=" in argument and not argument.startswith("-")]
    # Hydra prints and saves a sweep's command line before any job validates its settings.
    if any(map(_URL_WITH_CREDENTIALS_OVERRIDE_PATTERN.match, overrides)):
        raise StanceError("A server URL may contain no user name, password or query, because a sweep logs it.")
    override_by_argument = dict(zip(overrides, OverridesParser.create().parse_overrides(overrides), strict=True))
    explicit_keys = {override.key_or_group for override in override_by_argument.values()}
    swept_keys = {override.key_or_group for override in override_by_argument.values() if override.is_sweep_override()}

    defaults = _get_sweep_defaults(overrides, swept_keys)
    expanded_arguments = [f"{key}={value}" for key, value in defaults.items() if key not in explicit_keys]
    for argument in arguments:
        key = argument.partition("=")[0]
        group, separator, _ = key.partition(".")
        if separator and group in _VARIABLE_KEY_GROUPS and swept_keys & {group, "experiment"}:
            # Hydra validates a key such as `model.encoder` against the default model, even if the sweep has only other
            # models. The prefix ++ skips that, so the key is validated against the first job's config instead.
            compose_config([*_get_first_job_choices(override_by_argument), f"{key}=null"])
            expanded_arguments.append(f"++{argument}")
        else:
            expanded_arguments.append(argument)
    return expanded_arguments
