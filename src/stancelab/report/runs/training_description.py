"""The sentence of a methods section on a model's optimizer, learning rate, batch size and epochs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stancelab.report.model_description import MemberMetadata, get_default_optimizer_name, pluralize
from stancelab.report.runs.loading import Run


def _get_class_name(config: dict[str, Any]) -> str:
    return str(config["_target_"]).rpartition(".")[2]


def _describe_epochs(runs: Sequence[Run], member: MemberMetadata) -> str:
    """Return the maximum number of epochs, with the range of those that validation selected over seeds and splits."""
    settings = runs[0].settings
    epochs_phrase = pluralize(settings["trainer"].get("max_epochs") or member["epochs"], "epoch")
    selected_epochs = {
        int(record.best_checkpoint["epoch"])
        for run in runs
        for model in run.trained_models
        for record in model.members
        if record.name == member["name"] and "epoch" in record.best_checkpoint and (model.cv or model.dev)
    }
    if not (selected_epochs and settings["cv"]["select"]):
        return epochs_phrase
    selected_phrase = " to ".join(map(str, sorted({min(selected_epochs), max(selected_epochs)})))
    return f"at most {epochs_phrase} (validation selected {selected_phrase})"


def _describe_member_training(runs: Sequence[Run], member: MemberMetadata) -> str:
    """Return a clause such as "trained with Adam at a learning rate of 0.004, in batches of 50, for 8 epochs"."""
    settings = runs[0].settings
    optimizer = settings.get("optimizer") or {}
    optimizer_name = _get_class_name(optimizer) if optimizer else get_default_optimizer_name(member)
    learning_rate = np.format_float_positional(
        float(optimizer.get("lr") or member["lr"]), 4, fractional=False, trim="-"
    )
    clause = f"trained with {optimizer_name} at a learning rate of {learning_rate}"
    if scheduler := settings.get("scheduler"):
        clause += f", under the schedule {_get_class_name(scheduler)}"
    clause += f", in batches of {member['batch_size']}"
    accumulated_count = settings["trainer"].get("accumulate_grad_batches") or member.get("accumulate_grad_batches", 1)
    if accumulated_count != 1:
        clause += f", with gradients accumulated over {accumulated_count} batches"
    return f"{clause}, for {_describe_epochs(runs, member)}"


def describe_training(runs: Sequence[Run]) -> list[str]:
    """Return a sentence for each member that gradient descent trained, from `runs` that differ only in their seed."""
    members = runs[0].members
    sentences = []
    for member in members:
        if get_default_optimizer_name(member) and {"lr", "batch_size", "epochs"} <= member.keys():
            subject = "It" if len(members) == 1 else f"Its member “{member['name']}”"
            sentences.append(f"{subject} was {_describe_member_training(runs, member)}.")
    return sentences
