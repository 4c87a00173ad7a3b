"""`StanceModel`: a trained or zero-shot model that predicts the stance of raw text."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from itertools import compress
from typing import Any, Literal

import numpy as np

from stancelab import __version__
from stancelab.core.labels import UNLABELLED, LabelReader
from stancelab.core.posts import Posts, normalize_target
from stancelab.core.predictions import FailureCause, PredictionFailure, Predictions, combine_logits
from stancelab.core.predictor import JOINT_MODEL_KEY, DropCachesOnPickleMixin, LoadOptions, warn_context_is_ignored
from stancelab.core.records import MemberRecord
from stancelab.core.registry import ZERO_SHOT_KIND, get_predictor_class
from stancelab.core.text_repair import repair_text
from stancelab.errors import StanceError, format_list
from stancelab.inference.explanation import (
    WordWeights,
    compute_word_effects,
    estimate_word_effects,
    find_estimable_posts,
)
from stancelab.inference.failures import build_language_profiles, report_failures, require_readable_language
from stancelab.inference.inputs import convert_to_posts
from stancelab.inference.language_routing import LanguageRouter, RoutedModels
from stancelab.inference.manifest import Provenance
from stancelab.inference.model_state import ModelState
from stancelab.inference.parallel import ParallelPredictor
from stancelab.inference.serialization import load_model, save_model
from stancelab.inference.training_rows import TrainingRows
from stancelab.tables.read_options import normalize_explicit_target
from stancelab.text.language import AUTO, parse_language, take_systematic_sample
from stancelab.text.tokenization import tokenize
from stancelab.utils.console import log
from stancelab.utils.filesystem import expand_user_path
from stancelab.utils.hashing import hash_json

_PREDICTION_CHUNK_SIZE = 65_536

Targets = str | Iterable[str] | None


class StanceModel(ModelState, DropCachesOnPickleMixin):
    """A model that predicts the stance of posts towards targets.

    Get one from `stancelab.train`, `StanceModel.load` or `StanceModel.zero_shot`, not from the constructor.

    Attributes:
        labels: The names of all labels, in the order of the columns of `predict_proba`.
        stances: The labels that the model can predict: for most models, those that occur in the training data. Any
            other label has probability 0.
        targets: The targets that the model accepts, or None if it accepts any.
        metrics: The scores by split, such as `metrics["cv"]["f_avg"]`. It has `dev` scores if the model was trained
            with a dev set, and `test` scores if `stancelab.train` was given a test set.

    Example:
        ```python
        model = StanceModel.load("my-run")
        labels = model.predict(["Never going back!", "So lonely"], target="Remote work")
        ```
    """

    def __repr__(self) -> str:
        kinds = " + ".join(predictor.kind for predictor in self.predictors)
        return f"StanceModel({kinds}; {format_list(self.targets or ['any target'])})"

    def predict(
        self,
        texts: Any,
        target: Targets = None,
        *,
        targets: Iterable[str] | None = None,
        context: Any = None,
        language: str | None = None,
    ) -> list[str]:
        """Return the most probable label of each post.

        Args:
            texts: One post, a list or column of posts, or a table. A table is a pandas, polars, Arrow or Hugging Face
                table, a dict of columns or a list of dicts.
            target: One target for all posts, or one for each post. It may be None if the table has a target column,
                or if the model was trained on a single target.
            targets: In place of `target`, a list of targets for each of which every post is predicted.
            context: The text that the posts reply to: one string for all posts, one for each post, or the name of a
                column of the table. A post whose context is None or "" is read alone.
            language: The language code of the posts, such as "en". None identifies each post's language.

        Returns:
            A list with one label per post, even if `texts` is one string. The label is "" for a post that is empty,
            is in a language that the model cannot read, or was rejected by an LLM server. With `targets`, it has one
            label per post and target: first all of the first post's, in the order of `targets`.

        Raises:
            StanceError: If a target is missing or unknown, the numbers of texts and targets differ, the model cannot
                read `language`, or most posts are unreadable or rejected.

        Example:
            ```python
            labels = model.predict(["Never going back!", "Too risky"], target=["Remote work", "Nuclear power"])
            work, power = model.predict("Never going back!", targets=["Remote work", "Nuclear power"])
            ```
        """
        return self._predict_arguments(texts, target, targets, context, language).predicted_names

    def predict_proba(
        self,
        texts: Any,
        target: Targets = None,
        *,
        targets: Iterable[str] | None = None,
        context: Any = None,
        language: str | None = None,
    ) -> np.ndarray:
        """Return the probability of each label for each post.

        Args:
            texts: One post, a list or column of posts, or a table, as for `predict`.
            target: One target for all posts, or one for each post, as for `predict`.
            targets: A list of targets for every post. The result has a row for each post and target, as for `predict`.
            context: The text that each post replies to, as for `predict`.
            language: The language code of the posts, such as "en". None identifies each post's language.

        Returns:
            An array of shape (post_count, label_count), with columns in the order of `labels`. A row is NaN for a post
            that is empty, is in a language that the model cannot read, or was rejected by an LLM server.

        Raises:
            StanceError: In the same cases as `predict`.

        Example:
            ```python
            probabilities = model.predict_proba(["Never going back!"], target="Remote work")
            probability_by_label = dict(zip(model.labels, probabilities[0]))
            ```
        """
        return self._predict_arguments(texts, target, targets, context, language).probabilities

    def explain(
        self,
        texts: Any,
        target: Targets = None,
        by: Literal["attention", "effect", "gradient"] | None = None,
        *,
        targets: Iterable[str] | None = None,
        context: Any = None,
        language: str | None = None,
    ) -> Any:
        """Return a weight for each word of each post.

        Args:
            texts: One post, a list or column of posts, or a table, as for `predict`.
            target: One target for all posts, or one for each post, as for `predict`.
            targets: A list of targets for every post. The result has a row for each post and target, as for `predict`.
            by: The attribution method. "attention" gives the model's attention weights. "effect" gives the log-odds
                of the predicted label minus its log-odds without the word; this costs one prediction per word, and
                groups the words of a post that has more than 40. "gradient" is the method of `predict --explain`: for
                a zero-shot or frozen encoder in 8 bits it estimates those effects at the cost of about three
                predictions, and for other models, replies and long texts it equals "effect". None uses attention if
                the model has it, and otherwise "effect".
            context: The text that each post replies to, as for `predict`.
            language: The language code of the posts, such as "en". None identifies each post's language.

        Returns:
            A list of (word, weight) pairs in text order if `texts` is one string and `targets` is None, and otherwise
            one such list per post and target. The list is empty for a post in a language that the model cannot read.

        Raises:
            StanceError: If `by` is "attention" and the model has none, a target is missing or unknown, the numbers
                of texts and targets differ, or the model cannot read `language` or most posts.

        Example:
            ```python
            for word, weight in model.explain("Never going back!", target="Remote work"):
                print(word, weight)
            ```
        """
        posts = self._convert_arguments(texts, target, targets, context)
        model = self.resolve_model_for_language(posts, language)
        weights_by_post = None
        if by == "gradient":
            weights_by_post = model.estimate_word_effects(model.predict_posts(posts))
        elif by != "effect":
            weights_by_post = self.compute_attention(posts)
        if weights_by_post is None:
            if by == "attention":
                raise StanceError(
                    'This model has no attention weights for by="attention". Use by="effect", or train model=tan.'
                )
            weights_by_post = model.compute_word_effects(posts)
        prepared_posts = self.prepare_posts(posts)
        for index, (text, post_target) in enumerate(zip(prepared_posts.texts, prepared_posts.targets, strict=True)):
            if model.find_unreadable_language(text, post_target):
                weights_by_post[index] = []
        return weights_by_post[0] if isinstance(texts, str) and targets is None else weights_by_post

    def find_evidence(
        self,
        texts: Any,
        target: Targets = None,
        *,
        targets: Iterable[str] | None = None,
        context: Any = None,
        language: str | None = None,
    ) -> list[str]:
        """Return the passage of each long post that decided its predicted label.

        Args:
            texts: One post, a list or column of posts, or a table, as for `predict`.
            target: One target for all posts, or one for each post, as for `predict`.
            targets: A list of targets for every post. The result has a row for each post and target, as for `predict`.
            context: The text that each post replies to, as for `predict`.
            language: The language code of the posts, such as "en". None identifies each post's language.

        Returns:
            A list with one passage of a few sentences for each label that `predict` returns. The passage is "" for a
            post of up to 256 tokens, which is read in one piece; for a post without a prediction; and for a post
            that takes no stance and does not mention the target.

        Raises:
            StanceError: If the model does not read long posts in windows, and in the same cases as `predict`.

        Example:
            ```python
            (passage,) = model.find_evidence(article, target="Remote work")
            ```
        """
        if not self.uses_windows:
            raise StanceError(
                "find_evidence needs a model that reads long posts in windows: a zero-shot model, or one with a frozen "
                "encoder that stancelab 0.4.0 or later trained. For this model, use explain."
            )
        predictions = self._predict_arguments(texts, target, targets, context, language)
        return self.resolve_model_for_language(predictions.posts, language).find_passages(predictions)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Save the model atomically, as a directory of JSON and safetensors files.

        Args:
            folder: The output directory, which must be missing or empty.

        Raises:
            StanceError: If `folder` is a file, or a directory that is not empty, or the model has an encoder for each
                language.
        """
        if self.routed_models:
            raise StanceError('A zero-shot model with language="auto" cannot be saved. Use a language code.')
        save_model(self, expand_user_path(folder))

    @classmethod
    def load(
        cls,
        folder: str | os.PathLike[str],
        device: str = "cpu",
        *,
        trust: str | Sequence[str] = (),
        url: str | None = None,
    ) -> "StanceModel":
        """Load a saved model, without executing any code from its directory.

        Args:
            folder: A run directory, or a directory that `save` wrote.
            device: "cpu" or "gpu".
            trust: The name of each module that may be imported for a custom net.
            url: The URL of the server, for a model with an LLM member.

        Returns:
            The model, which may have been saved by this version of stancelab or by any earlier one.

        Raises:
            StanceError: If `folder` has no model, a file is missing or fails its checksum, the format is from a later
                version, `device` is unavailable, or the module of a custom net is not in `trust`.

        Example:
            ```python
            model = StanceModel.load("maxpool", trust="mynets")
            ```
        """
        return load_model(cls, folder, LoadOptions(device, trust, url))

    @classmethod
    def zero_shot(
        cls,
        encoder: str = "nli",
        language: str = "other",
        device: str = "cpu",
        *,
        labels: Sequence[str] | None = None,
        codebook: Any = None,
    ) -> "StanceModel":
        """Create a model that accepts any target and needs no training data.

        Args:
            encoder: The Hugging Face name or the directory of a natural language inference (NLI) model. "nli" selects
                the default for `language`.
            language: The language code of the posts, such as "en" or "zh", or "other" for a multilingual encoder.
                "auto" loads the default encoder of each language, and gives each post that of its own language. Such
                a model cannot be saved.
            device: "cpu" or "gpu".
            labels: The names of the possible stances. The default is FAVOR, AGAINST and NONE.
            codebook: A codebook, as a path or a dict. It defines custom labels, and may describe the targets.

        Returns:
            A model whose `targets` is None.

        Raises:
            StanceError: If `language`, `labels` or `codebook` is invalid, or `encoder` cannot be loaded as an NLI
                model.

        Example:
            ```python
            model = StanceModel.zero_shot(language="en")
            labels = model.predict(["Bring back the night trains"], target="Rail travel")
            ```
        """
        from stancelab.datasets.codebook import create_label_reader

        if language == AUTO:
            create_model = partial(cls.zero_shot, encoder, device=device, labels=labels, codebook=codebook)
            return cls.from_router(LanguageRouter.from_encoder_role(encoder), create_model)
        language = parse_language(language)
        label_set = create_label_reader(labels, codebook).labels
        predictor = get_predictor_class(ZERO_SHOT_KIND).create_zero_shot(encoder, language, device, label_set)
        member = MemberRecord(name="zero-shot", kind=predictor.kind, weight=1.0, **predictor.metadata)
        return cls(
            predictors=[predictor],
            weights=[1.0],
            stances=list(label_set.names),
            targets=None,
            trained_targets=[],
            training_rows=TrainingRows.create_empty(len(label_set)),
            language_profiles=build_language_profiles([predictor], Posts(), language),
            provenance=Provenance(
                name="zero-shot", stancelab_version=__version__, training_row_count=0, members=[member]
            ),
            checksum=hash_json([member.to_json_dict(), asdict(label_set)]),
        )

    # The members below serve stancelab's other packages, and are not part of the documented API.

    @staticmethod
    def from_router(router: LanguageRouter, create_model: Callable[[str], "StanceModel"]) -> "StanceModel":
        """Return a model that delegates each post to the zero-shot model that `create_model` returns for its route."""
        routed_models = RoutedModels.create(router, lambda route: create_model(route).copy_without_language_check())
        models = list(routed_models.model_by_route.values())
        model = replace(models[0], checksum=hash_json([routed_model.checksum for routed_model in models]))
        model.routed_models = routed_models
        return model

    @property
    def is_slow(self) -> bool:
        """Return whether a predictor is slow enough to justify caching its predictions."""
        return any(predictor.is_slow for predictor in self.predictors)

    @property
    def uses_server(self) -> bool:
        """Return whether a predictor sends posts to a server, which may reject some."""
        return any(predictor.uses_server for predictor in self.predictors)

    @property
    def uses_windows(self) -> bool:
        """Return whether a predictor reads a long post in windows, one of which is the evidence for its label."""
        return any(predictor.uses_windows for predictor in self.predictors)

    @property
    def uses_context(self) -> bool:
        """Return whether a predictor reads the context of a reply."""
        return any(predictor.uses_context for predictor in self.predictors)

    def warn_about_context(self, has_context: bool, option: str) -> None:
        """Log a warning if the posts have context that the model ignores, or lack context that it was trained with."""
        hinted_roles = self.column_hints.column_by_role
        if has_context and not self.uses_context:
            warn_context_is_ignored(" + ".join(predictor.kind for predictor in self.predictors))
        elif self.uses_context and not has_context and ("context" in hinted_roles or "parent" in hinted_roles):
            log.warning(
                "The model was trained on replies with their context, and these posts have none: use %s.", option
            )

    @cached_property
    def _target_by_key(self) -> dict[str, str]:
        """Map the normalized form of each trained target and of each alias to the canonical target."""
        # A model of format 1 or 2 may store an unrepaired target.
        target_by_key = {normalize_target(repair_text(target)): target for target in self.trained_targets}
        target_by_alias_key = {
            normalize_target(alias): target
            for alias, target in self.target_aliases.items()
            if target in target_by_key.values()
        }
        return target_by_alias_key | target_by_key

    def match_target(self, target: str | None) -> str:
        """Return the canonical name of `target`, which may be empty if the model was trained on a single target."""
        name = normalize_explicit_target(target)
        if not name:
            if len(self.trained_targets) == 1:
                return self.trained_targets[0]
            targets_hint = f" The model's targets are {format_list(self.targets)}." if self.targets else ""
            raise StanceError(f"The target is missing.{targets_hint}")
        if self.targets is None:
            return self._target_by_key.get(normalize_target(name), name)
        if normalize_target(name) not in self._target_by_key:
            raise StanceError(
                f"Unknown target {name[:80]!r}. The model's targets are {format_list(self.targets)}. "
                "For new targets, use a zero-shot model, or train with cv.unseen_targets=true."
            )
        return self._target_by_key[normalize_target(name)]

    def accepts_target(self, target: str) -> bool:
        """Return whether `match_target` accepts the normalized, non-empty `target`."""
        return self.targets is None or normalize_target(target) in self._target_by_key

    def restrict_labels(self, labels: Sequence[str]) -> None:
        """Restrict the predictions to `labels`, so that every other label has probability 0."""
        label_indices = set(map(LabelReader(self.label_set), labels))
        allowed_labels = [
            name for index, name in enumerate(self.labels) if index in label_indices and name in self.stances
        ]
        if len(allowed_labels) < max(2, len(label_indices)):
            raise StanceError(
                f"--labels must name two or more of the model's labels, {format_list(self.stances)}, "
                f"got {format_list(labels)}."
            )
        self.stances = allowed_labels
        vars(self).pop("_model_without_language_check", None)
        if self.routed_models:
            for model in self.routed_models.model_by_route.values():
                model.restrict_labels(labels)

    def copy_without_language_check(self) -> "StanceModel":
        """Return a shallow copy that predicts a post in any language."""
        model = copy.copy(self)
        model.language_profiles = {}
        return model

    def split_by_language(self, posts: Posts) -> Iterator[tuple[np.ndarray, "StanceModel"]]:
        """Yield row indices of `posts`, each with the model that predicts those rows without identifying a language.

        An explanation predicts parts of a post, which must get the same model as the post, whatever their language.
        """
        if self.routed_models:
            yield from self.routed_models.split_posts(posts)
        else:
            yield np.arange(len(posts)), self._model_without_language_check if self.language_profiles else self

    @cached_property
    def _model_without_language_check(self) -> "StanceModel":
        return self.copy_without_language_check()

    def compute_word_effects(self, posts: Posts) -> list[WordWeights]:
        """Return the effect of each word of each post on the log-odds of its predicted label."""
        effects_by_row: dict[int, WordWeights] = {}
        for row_indices, model in self.split_by_language(posts):
            effects = compute_word_effects(model.predict_posts, posts.select_rows(row_indices))
            effects_by_row.update(zip(row_indices.tolist(), effects, strict=True))
        return [effects_by_row[row_index] for row_index in range(len(posts))]

    def estimate_word_effects(self, predictions: Predictions) -> list[WordWeights]:
        """Return `compute_word_effects` of the posts, estimated from gradients where possible, or [] for no label."""
        effects_by_post: list[WordWeights] = [[] for _ in predictions.posts.texts]
        predicted_indices = np.flatnonzero(predictions.predicted_indices != UNLABELLED)
        for indices, model in self.split_by_language(predictions.posts.select_rows(predicted_indices)):
            row_indices = predicted_indices[indices]
            posts = model.prepare_posts(predictions.posts.select_rows(row_indices))
            is_estimated = find_estimable_posts(model, posts)
            estimated_indices = row_indices[is_estimated]
            probabilities = predictions.probabilities[estimated_indices]
            all_effects = estimate_word_effects(model, posts.filter_rows(is_estimated), probabilities)
            all_effects += compute_word_effects(model.predict_posts, posts.filter_rows(~is_estimated))
            for row_index, effects in zip([*estimated_indices, *row_indices[~is_estimated]], all_effects, strict=True):
                effects_by_post[row_index] = effects
        return effects_by_post

    def find_passages(self, predictions: Predictions) -> list[str]:
        """Return each post's evidence, from the first predictor that reads in windows. `uses_windows` must be true."""
        passages = np.full(len(predictions.posts), "", object)
        label_indices = predictions.predicted_indices
        predicted_indices = np.flatnonzero(label_indices != UNLABELLED)
        for indices, model in self.split_by_language(predictions.posts.select_rows(predicted_indices)):
            row_indices = predicted_indices[indices]
            posts = model.prepare_posts(predictions.posts.select_rows(row_indices))
            predictor = next(predictor for predictor in model.predictors if predictor.uses_windows)
            passages[row_indices] = predictor.find_evidence(posts, label_indices[row_indices])
        return list(passages)

    def resolve_model_for_language(self, posts: Posts, language: str | None, option: str = "language") -> "StanceModel":
        """Return the model to use for `posts`: itself, or a copy that identifies no language if `language` is given.

        Raises `StanceError`, which names `option`, if the model cannot read `language`, or else most of `posts`.
        """
        if language is not None:
            language = parse_language(language, option)
            if self.routed_models:
                return self.routed_models.get_model(language)
        if self.language_profiles:
            sample = self.prepare_posts(posts.select_rows(take_systematic_sample(range(len(posts)))))
            require_readable_language(self.language_profiles, sample, language, option)
        return self if language is None else self.copy_without_language_check()

    def find_unreadable_language(self, text: str, target: str) -> str | None:
        """Return the language of a prepared post if the model cannot read it, and otherwise None."""
        profile = self.language_profiles.get(target) or self.language_profiles.get(JOINT_MODEL_KEY)
        return profile.find_unreadable_language(text) if profile else None

    def prepare_posts(self, posts: Posts) -> Posts:
        """Return `posts` with cleaned texts and canonical targets. A target that has no text at all becomes ""."""
        posts = posts.clean_texts()
        distinct_targets = dict.fromkeys(compress(posts.targets, posts.texts))
        canonical_by_target = {target: self.match_target(target) for target in distinct_targets}
        return replace(posts, targets=[canonical_by_target.get(target, "") for target in posts.targets])

    def predict_posts(self, posts: Posts) -> Predictions:
        """Return the predictions for `posts`. A post that fails gets NaN and an entry in `failures`, not an error."""
        if self.routed_models:
            probabilities = np.empty((len(posts), len(self.labels)))
            for row_indices, model in self.routed_models.split_posts(posts):
                probabilities[row_indices] = model.predict_posts(posts.select_rows(row_indices)).probabilities
        elif all(predictor.prefers_processes for predictor in self.predictors):
            probabilities = self._parallel_predictor.predict(self._compute_probabilities, posts)
        else:
            probabilities = self._compute_probabilities(posts)
        return Predictions(posts, probabilities, self.label_set, self._find_failures(posts, probabilities))

    def compute_attention(self, posts: Posts) -> list[WordWeights] | None:
        """Return each post's (token, weight) pairs from the first predictor that has attention, or None."""
        posts = replace(posts.clean_texts(), targets=[self.match_target(target) for target in posts.targets])
        for predictor in self.predictors:
            weights_by_post = predictor.compute_attention(posts)
            if weights_by_post is not None:
                # The inner zip is not strict, since a post with no tokens still has one weight.
                return [
                    list(zip(tokenize(text), weights, strict=False))
                    for text, weights in zip(posts.texts, weights_by_post, strict=True)
                ]
        return None

    @cached_property
    def _parallel_predictor(self) -> ParallelPredictor:
        return ParallelPredictor()

    def _convert_arguments(self, texts: Any, target: Targets, targets: Targets, context: Any) -> Posts:
        posts = convert_to_posts(texts, target, self.column_hints, context, targets)
        if context is None or posts.has_context:
            self.warn_about_context(posts.has_context, "context=")
        return posts

    def _predict_arguments(
        self, texts: Any, target: Targets, targets: Targets, context: Any, language: str | None
    ) -> Predictions:
        """Validate and predict the arguments of `predict` or `predict_proba`, and report the failures."""
        posts = self._convert_arguments(texts, target, targets, context)
        predictions = self.resolve_model_for_language(posts, language).predict_posts(posts)
        report_failures(predictions.probabilities, predictions.failures, "language")
        return predictions

    def _compute_probabilities(self, posts: Posts) -> np.ndarray:
        """Return probabilities of shape (len(posts), label_count), computed in this process, once per distinct post."""
        posts = self.prepare_posts(posts)
        first_index_by_post: dict[tuple[str, ...], int] = {}
        first_indices = []
        for index, input_key in enumerate(posts.get_input_keys()):
            first_indices.append(first_index_by_post.setdefault(input_key, index))
        readable_indices = [
            index
            for index in first_index_by_post.values()
            if posts.texts[index] and not self.find_unreadable_language(posts.texts[index], posts.targets[index])
        ]

        def get_logits(predictor_slice: slice, row_indices: np.ndarray) -> np.ndarray:
            selected_posts = posts.select_rows(row_indices)
            return np.stack(
                [predictor.compute_logits(selected_posts) for predictor in self.predictors[predictor_slice]]
            )

        probabilities = np.full((len(posts), len(self.labels)), np.nan)
        label_mask = np.isin(self.labels, self.stances)
        for start in range(0, len(readable_indices), _PREDICTION_CHUNK_SIZE):
            chunk_indices = np.array(readable_indices[start : start + _PREDICTION_CHUNK_SIZE], int)
            probabilities[chunk_indices] = combine_logits(
                get_logits, chunk_indices, self.weights, self.cascade, label_mask
            )
        return probabilities[np.array(first_indices, int)]

    def _find_failures(self, posts: Posts, probabilities: np.ndarray) -> dict[int, PredictionFailure]:
        """Return, by row index, why each post that has a text got no prediction."""
        failed_indices = np.flatnonzero(np.isnan(probabilities[:, 0]))
        failed_posts = self.prepare_posts(posts.select_rows(failed_indices))
        failures = {}
        for index, text, target in zip(failed_indices.tolist(), failed_posts.texts, failed_posts.targets, strict=True):
            if not text:
                continue
            language = self.find_unreadable_language(text, target)
            if language:
                failures[index] = PredictionFailure(FailureCause.LANGUAGE, language)
                continue
            for predictor in self.predictors:
                error_message = predictor.get_error(target, text)
                if error_message:
                    failures[index] = PredictionFailure(FailureCause.SERVER, error_message)
                    break
        return failures
