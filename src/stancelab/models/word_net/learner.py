"""Training of word-level networks with Lightning."""

import torch

from stancelab.core.predictor import FoldWeights
from stancelab.core.settings import InstantiateConfig
from stancelab.errors import StanceError
from stancelab.lightning.datamodule import WordDataModule
from stancelab.lightning.learner import GradientLearner
from stancelab.lightning.module import StanceModule
from stancelab.models.word_net.predictor import WordNetPredictor
from stancelab.models.word_net.settings import WordNetSettings
from stancelab.nets.base import Batch, WordNet
from stancelab.nets.registry import build_net, resolve_net_class, resolve_net_options
from stancelab.utils.devices import seed_torch


class WordNetLearner(GradientLearner[WordNetSettings]):
    """A learner that trains one network over static word embeddings for each split."""

    data: WordDataModule

    def prepare_inputs(self) -> None:
        """Resolve the network's class and options, and build the data module."""
        super().prepare_inputs()
        settings = self.settings
        task = self.task
        self.configure_joint(settings.joint)
        self.net_type = resolve_net_class(settings.net)
        has_multiple_targets = self.is_joint and (
            len(set(task.train_posts.targets)) > 1 or task.training_settings.cv.unseen_targets
        )
        self.options = resolve_net_options(self.net_type, settings.model_extra or {}, has_multiple_targets)
        may_ignore_target = settings.joint is True or task.training_settings.cv.unseen_targets
        if not self._warm_up_net().reads_target and has_multiple_targets and not may_ignore_target:
            raise StanceError(
                f"One model must serve all targets, since {task.get_joint_reason()}, "
                f"and this {settings.net} cannot see the "
                "target. Use model=tan, lstme, svm or frozen, or set model.joint=true to ignore the target."
            )
        self.data = WordDataModule(task, settings.batch_size, self.soft_labels)
        self.metadata |= {
            "net": settings.net,
            **self.data.metadata,
            "has_attention": self.net_type.attention is not WordNet.attention,
        }

    def _warm_up_net(self) -> WordNet:
        """Return a network after one forward pass, which initializes Numba once instead of in every worker."""
        with seed_torch(0), torch.no_grad():
            # The dimension of an embeddings file is unknown until it is read.
            embedding_dim = getattr(self.task.training_settings.embeddings, "width", 300)
            net = build_net(self.net_type, embedding_dim, self.options).eval()
            word_vector = torch.zeros(1, embedding_dim)
            net(Batch(word_vector, torch.zeros(1, 1, dtype=torch.long), torch.tensor([1]), word_vector))
        return net

    def create_module(self, optimizer: InstantiateConfig | None, scheduler: InstantiateConfig | None) -> StanceModule:
        """Return an untrained Lightning module."""
        return StanceModule(self.net_type, optimizer, scheduler, self.settings)

    def create_predictor(self, fold_weights: FoldWeights) -> WordNetPredictor:
        """Return a predictor with `fold_weights`."""
        return WordNetPredictor(fold_weights, self.task.labels, self.data.embedding_table, self.net_type, self.options)
