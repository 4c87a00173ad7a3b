"""The LightningDataModule and LightningModule, for a custom Trainer and for stancelab's cross-validation."""

from stancelab.lightning.datamodule import StanceDataModule
from stancelab.lightning.module import StanceModule

__all__ = ["StanceDataModule", "StanceModule"]
