"""Temperature scaling and ensemble weighting."""

import numpy as np

from stancelab.training.calibration import WeightPrior, fit_weights


def test_fit_weights_recovers_true_weights():
    rng = np.random.default_rng(0)
    true_logits = rng.normal(size=(5000, 3))
    labels = (true_logits + rng.gumbel(size=true_logits.shape)).argmax(1)
    # The first member is overconfident by a factor of 4, and the second is noise.
    member_logits = np.stack([4 * true_logits, rng.normal(size=true_logits.shape)])
    prior = WeightPrior.from_label_requirements([True, True])
    weights = fit_weights(member_logits, labels, np.ones(3, bool), prior)
    np.testing.assert_allclose(weights, [0.25, 0], atol=0.04)
