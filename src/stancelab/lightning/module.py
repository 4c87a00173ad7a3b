"""The LightningModule of a word net, which builds the net from its data and restores it from a checkpoint."""

import multiprocessing
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stancelab.configuration.compose import load_model_settings
from stancelab.core.labels import LabelSet
from stancelab.core.predictor import JOINT_MODEL_KEY
from stancelab.core.registry import get_predictor_class
from stancelab.core.settings import GradientModelSettings
from stancelab.errors import StanceError
from stancelab.inference.failures import build_language_profiles
from stancelab.inference.stance_model import StanceModel
from stancelab.inference.training_rows import TrainingRows
from stancelab.lightning.datamodule import StanceDataModule, TaskDataModule, WordDataModule
from stancelab.lightning.network_module import NetworkModule
from stancelab.lightning.optimization import ConfigOrFactory
from stancelab.nets.base import WordNet
from stancelab.nets.embedding import WordNetWithEmbeddings
from stancelab.nets.registry import build_net, get_builtin_nets, get_net_name, resolve_net_class, resolve_net_options

# The key under which a Lightning checkpoint stores the architecture.
_CHECKPOINT_KEY = "stancelab"
# The model keys that a StanceModule does not accept, each with the hint for its error message.
_HINT_BY_UNSUPPORTED_KEY = {
    "batch_size": "Pass it to the StanceDataModule.",
    "epochs": "Pass max_epochs to the Trainer.",
    "joint": "A StanceDataModule with target=None trains one net for all targets.",
    "teacher": "Use stancelab.train for distillation.",
    "max_taught": "Use stancelab.train for distillation.",
}


def _build_settings(net_name: str, overrides: dict[str, Any]) -> Any:
    """Return the model settings of `net_name` with `overrides`. A custom net has the defaults of `tan`."""
    for key in overrides:
        if key in _HINT_BY_UNSUPPORTED_KEY:
            raise StanceError(f"{key} is not a setting of a StanceModule. {_HINT_BY_UNSUPPORTED_KEY[key]}")
    return load_model_settings(net_name if net_name in get_builtin_nets() else "tan", {**overrides, "net": net_name})


class StanceModule(NetworkModule):
    """A LightningModule that trains a word net on a `StanceDataModule`.

    The net is built when the Trainer starts, or by `prepare`, since its word vectors and labels come from the data.
    Each epoch logs `loss`, `f_avg`, `macro_f1`, `accuracy` and `mcc` under `train/`, `val/` or `test/`.
    `Trainer.predict` returns batches of probabilities of shape (batch_size, label_count).

    A checkpoint does not store `optimizer`, `scheduler` or a custom `net`: pass them to `load_from_checkpoint` again.

    Args:
        net: "tan", "lstm", "lstme" or "nbow", or a custom `WordNet`, as its class or as "module.Class".
        optimizer: A function from the parameter groups to an optimizer, such as `partial(torch.optim.SGD, lr=0.1)`.
            None selects Adam.
        scheduler: A function from the optimizer to a scheduler, which steps once per epoch, or to Lightning's
            `lr_scheduler` dict. None keeps the learning rate constant.
        settings: Complete model settings, as stancelab's cross-validation passes them. They replace `overrides`.
        **overrides: Values for the net's keys in `conf/model/`, such as `lr`, `hidden` and `averaging`.

    Raises:
        StanceError: If `net` cannot be found, or a key of `overrides` is unknown, has an invalid value, or belongs to
            the datamodule or the Trainer, as `batch_size` and `epochs` do.

    Example:
        ```python
        data = StanceDataModule("sample", target="Remote work", embeddings="random")
        module = StanceModule("tan", lr=0.001)
        pl.Trainer(max_epochs=8).fit(module, datamodule=data)
        labels = module.to_model(data).predict(["Never going back to the office!"])
        ```
    """

    def __init__(
        self,
        net: str | type[WordNet] = "tan",
        optimizer: ConfigOrFactory = None,
        scheduler: ConfigOrFactory = None,
        settings: GradientModelSettings | None = None,
        **overrides: Any,
    ) -> None:
        resolved_class = resolve_net_class(net) if isinstance(net, str) else net
        net_name = get_net_name(resolved_class)
        super().__init__(None, settings or _build_settings(net_name, overrides), optimizer, scheduler)
        self._net_class = resolved_class
        excluded_keys = {"name", "kind", *_HINT_BY_UNSUPPORTED_KEY}
        if net_name not in get_builtin_nets():
            # Loading a checkpoint must never import a module, so the caller passes a custom net again.
            excluded_keys.add("net")
        self.save_hyperparameters(self.settings.model_dump(exclude=excluded_keys))
        # The arguments that rebuild the network, which checkpoints store: `net`, `options`, `labels`, `vectors` (the
        # embedding table's signature), `width` (the embedding dimension) and `words` (those with tuned vectors).
        self._architecture: dict[str, Any] = {}
        # The `labels` and `vectors` of the latest datamodule.
        self._data_signature: dict[str, Any] = {}

    def setup(self, stage: str) -> None:
        """Build the net from the Trainer's datamodule, or raise `StanceError` if it has none and the net is unbuilt."""
        super().setup(stage)
        if self.network is None:
            raise StanceError(
                "Pass a StanceDataModule to the Trainer as datamodule=, or first to the module's prepare()."
            )

    def prepare(self, data: TaskDataModule) -> None:
        """Build the net for `data`, unless it is already built.

        A Trainer calls this for its datamodule. Call it to build the net earlier, or to pass plain data loaders.

        Args:
            data: The `StanceDataModule` that provides the word vectors and the labels.

        Raises:
            StanceError: If the net was built for other labels or other word vectors.
        """
        assert isinstance(data, WordDataModule)
        self._data_signature = {"labels": list(data.labels.names), "vectors": data.embedding_table.compute_checksum()}
        self._require_compatible_data(self._architecture)
        if self.network is None:
            tuned_word_ids = (
                data.source.get_word_ids(data.train_row_indices) if self.settings.tune_vectors else np.empty(0, int)
            )
            has_many_targets = len(data.targets) > 1 or data.task.training_settings.cv.unseen_targets
            is_joint = data.split.target == JOINT_MODEL_KEY and has_many_targets
            self._architecture = {
                "net": self.settings.net,
                "options": resolve_net_options(self._net_class, self.settings.model_extra or {}, is_joint),
                **self._data_signature,
                "width": data.source.vectors.shape[1],
                "words": data.source.words[tuned_word_ids].tolist(),
            }
            self._build_network(torch.from_numpy(data.source.vectors[tuned_word_ids]))
        super().prepare(data)

    def _require_compatible_data(self, architecture: dict[str, Any]) -> None:
        if not (architecture and self._data_signature):
            return
        if architecture["labels"] != self._data_signature["labels"]:
            raise StanceError(
                f"Label mismatch: the module was built for {architecture['labels']}, "
                f"but the datamodule has {self._data_signature['labels']}."
            )
        if architecture["vectors"] != self._data_signature["vectors"]:
            raise StanceError(
                "This module was trained on other word vectors. Create the StanceDataModule with the same data, "
                "embeddings and seed as in training."
            )

    def _build_network(self, tuned_vectors: Tensor) -> None:
        architecture = self._architecture
        settings = self.settings
        net = build_net(self._net_class, architecture["width"], architecture["options"], len(architecture["labels"]))
        if settings.init == "paper":
            for parameter in net.parameters():
                torch.nn.init.uniform_(parameter, -0.01, 0.01)
        self.network = WordNetWithEmbeddings(
            net, architecture["words"], tuned_vectors, settings.vector_dropout, settings.l2
        )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Store the architecture in `checkpoint`."""
        checkpoint[_CHECKPOINT_KEY] = self._architecture

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Rebuild the network with the architecture in `checkpoint`, before Lightning loads its weights."""
        architecture = checkpoint[_CHECKPOINT_KEY]
        if architecture == self._architecture:
            return
        # Only the class names are compared, since a module that runs as a script is named `__main__`.
        if architecture["net"].rpartition(".")[2] != self.settings.net.rpartition(".")[2]:
            raise StanceError(
                f"The checkpoint was saved for net={architecture['net']}, got net={self.settings.net}. "
                f"Pass the checkpoint's net."
            )
        self._require_compatible_data(architecture)
        self._architecture = architecture
        self._build_network(torch.zeros(len(architecture["words"]), architecture["width"]))
        self.set_labels(LabelSet.from_names(architecture["labels"]))

    def teardown(self, stage: str) -> None:
        """In a worker of `ddp_spawn` or `ddp_notebook`, add the architecture to the `state_dict`.

        Only that returns to the main process, whose copy of this module may have no network to load the weights into.
        """

        def add_architecture(module: Any, state_dict: dict[str, Any], prefix: str, metadata: Any) -> None:
            state_dict[_CHECKPOINT_KEY] = self._architecture

        if self.trainer.world_size > 1 and multiprocessing.parent_process():
            self.register_state_dict_post_hook(add_architecture)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Load the weights, after building the network if `state_dict` has its architecture."""
        if _CHECKPOINT_KEY in state_dict:
            state_dict = dict(state_dict)
            self.on_load_checkpoint({_CHECKPOINT_KEY: state_dict.pop(_CHECKPOINT_KEY)})
        return super().load_state_dict(state_dict, strict, assign)

    def to_model(self, data: StanceDataModule) -> StanceModel:
        """Convert the net to a `StanceModel`, which predicts from raw text and can be saved.

        Args:
            data: The datamodule that the net was trained on. It provides the word vectors and the targets.

        Returns:
            A model with a copy of the current weights. Its probabilities are not calibrated.

        Raises:
            StanceError: If the net was built for other labels or other word vectors than those of `data`.

        Example:
            ```python
            module = StanceModule.load_from_checkpoint("checkpoints/last.ckpt")
            module.to_model(data).save("my-model")
            ```
        """
        self.prepare(data)
        target = data.split.target
        weights_by_target = {target: [self.network.export_weights()]}
        predictor = get_predictor_class(self.settings.kind)(
            weights_by_target, data.labels, data.embedding_table, self._net_class, self._architecture["options"]
        )
        if target:
            accepted_targets = [target]
        elif data.task.training_settings.cv.unseen_targets:
            accepted_targets = None
        else:
            accepted_targets = data.targets
        training_posts = data.task.posts.select_rows(data.split.train_indices)
        out_of_fold_probabilities = np.full((len(training_posts), len(data.labels)), np.nan)
        return StanceModel(
            predictors=[predictor],
            weights=[1.0],
            stances=list(data.labels.names),
            targets=accepted_targets,
            trained_targets=list(accepted_targets or ()),
            training_rows=TrainingRows.from_posts(training_posts, out_of_fold_probabilities),
            language_profiles=build_language_profiles([predictor], training_posts, data.task.language),
        )
