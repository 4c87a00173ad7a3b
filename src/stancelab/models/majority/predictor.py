"""Prediction with the majority baseline."""

import numpy as np

from stancelab.core.posts import Posts
from stancelab.core.predictor import BasePredictor


class MajorityPredictor(BasePredictor):
    """A predictor whose logits are the logarithms of the smoothed label counts of a post's target."""

    kind = "majority"

    @property
    def is_multilingual(self) -> bool:
        """Return True, since it ignores the text."""
        return True

    def _compute_model_logits(self, model_key: str, posts: Posts) -> np.ndarray:
        fold_logits = []
        for weights in self.fold_weights[model_key]:
            target_to_index = {target: index for index, target in enumerate(weights.words)}
            # The last row of `counts` is the total over all targets, which unseen targets use.
            target_indices = [target_to_index.get(target, -1) for target in posts.targets]
            fold_logits.append(np.log(weights.arrays["counts"][target_indices] + 0.5))
        return np.mean(fold_logits, 0)
