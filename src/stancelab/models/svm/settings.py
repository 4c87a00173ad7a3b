"""Settings of `kind: svm`."""

from stancelab.core.settings import DistillableSettings
from stancelab.utils.validation import AutoOrBool, NonEmptyList, PositiveFiniteFloat, UnitIntervalFloat


class SvmSettings(DistillableSettings):
    """Hyperparameters of the linear SVM."""

    # Whether all targets share one model. `auto` shares one only if the targets are too small or too many.
    joint: AutoOrBool
    # Inverse regularization strengths. Cross-validation selects one.
    c: NonEmptyList[PositiveFiniteFloat]
    # The exponent of the inverse-frequency class weights.
    balance: UnitIntervalFloat
