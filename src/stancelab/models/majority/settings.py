"""Settings of `kind: majority`."""

from stancelab.core.settings import ModelSettings


class MajoritySettings(ModelSettings):
    """The majority baseline, which has no hyperparameters."""

    # Averaging folds would break exact ties at random.
    always_refit = True
