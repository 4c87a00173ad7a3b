"""Validation of a prompted language model. Fitting only samples the few-shot examples."""

from stancelab.core.learner import BaseLearner, FitRequest, FitResult
from stancelab.core.predictor import JOINT_MODEL_KEY, FoldWeights
from stancelab.core.task import Task
from stancelab.models.llm.predictor import LlmPredictor
from stancelab.models.llm.prompt import sample_examples
from stancelab.models.llm.settings import LlmSettings


class LlmLearner(BaseLearner[LlmSettings]):
    """A learner whose weights are the few-shot examples of a split."""

    supports_unseen_targets = True
    # The server does the computation, and `settings.parallel` limits the concurrent requests.
    max_workers = 1
    can_stop_early = False
    # The response cache resumes a run instead. Unlike the fit cache, it is keyed by the served model.
    is_resumable = False

    @classmethod
    def needs_labels(cls, settings: LlmSettings, task: Task) -> bool:
        """Return False, since the model can predict without examples."""
        return False

    def prepare_inputs(self) -> None:
        """Create the predictor whose client all folds share."""
        self.metadata = {"llm": self.settings.llm}
        request_settings = self.settings.to_request_settings()
        self._prototype_predictor = LlmPredictor({}, self.task.labels, request_settings, self.settings.url)

    def fit(self, request: FitRequest) -> FitResult:
        """Sample examples from the training rows, and classify the validation rows with them."""
        train_posts = self.task.posts.select_rows(request.split.train_indices)
        validation_posts = self.task.posts.select_rows(request.split.validation_indices)
        examples = sample_examples(train_posts, self.settings.examples, request.split.seed)
        validation_logits = self.create_predictor({JOINT_MODEL_KEY: [examples]}).compute_logits(validation_posts)
        return FitResult([validation_logits], {0: examples})

    def create_predictor(self, fold_weights: FoldWeights) -> LlmPredictor:
        """Return a predictor with the examples in `fold_weights`."""
        return self._prototype_predictor.with_fold_weights(fold_weights)
