"""Assembles the application that serves a model, and perhaps a review of its predictions."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fastapi import FastAPI

from stancelab.core.posts import Posts
from stancelab.core.predictor import LoadOptions
from stancelab.datasets.correction_file import CorrectionFile, lock_correction_file
from stancelab.errors import StanceError
from stancelab.inference.batch_prediction import LANGUAGE_OPTION, is_zero_shot, open_prediction_job
from stancelab.inference.file_jobs import FileJobQueue
from stancelab.inference.model_worker import ModelWorker
from stancelab.inference.stance_model import StanceModel
from stancelab.server.app import create_app
from stancelab.server.file_routes import create_file_router
from stancelab.server.prediction_routes import RequestDefaults, create_prediction_router
from stancelab.server.review_routes import create_review_router
from stancelab.study.review_queue import ReviewQueue
from stancelab.tables.read_options import ReadOptions
from stancelab.text.language import AUTO, parse_language
from stancelab.utils.console import log
from stancelab.utils.filesystem import expand_user_path


@dataclass(frozen=True)
class ModelAppOptions:
    """The arguments of `stancelab serve RUN`."""

    run: str
    load_options: LoadOptions
    read_options: ReadOptions
    language: str | None = None
    posts_path: Path | None = None
    corrections_path: Path | None = None


def _load_model(options: ModelAppOptions) -> StanceModel:
    load_options = options.load_options
    if not is_zero_shot(options.run):
        return StanceModel.load(options.run, load_options.device, trust=load_options.trust, url=load_options.url)
    labels = list(options.read_options.labels or ()) or None
    language = options.language or AUTO
    return StanceModel.zero_shot(
        "nli", language, load_options.device, labels=labels, codebook=options.read_options.codebook
    )


def _build_retrain_command(options: ModelAppOptions, corrections_path: Path) -> str:
    # Only a review needs Hydra.
    from stancelab.experiment.retraining import build_initial_train_command, build_retrain_command

    if is_zero_shot(options.run):
        labels = list(options.read_options.labels or ())
        return build_initial_train_command(corrections_path, labels, options.read_options.codebook)
    return build_retrain_command(expand_user_path(options.run), corrections_path)


def _load_model_and_build_review_queue(
    options: ModelAppOptions, posts_path: Path, corrections_path: Path
) -> tuple[StanceModel, ReviewQueue]:
    """Predict the posts, and return the model to serve with their queue."""
    with open_prediction_job(
        options.run, posts_path, options.read_options, options.load_options, None, options.language
    ) as job:
        if options.read_options.labels:
            job.model.restrict_labels(list(options.read_options.labels))
        queue = ReviewQueue(job, CorrectionFile(corrections_path, job.model.label_set))
    # Such a job's encoders were chosen for the languages of its posts, and a request may be in any other.
    if is_zero_shot(options.run) and not options.language:
        return _load_model(options), queue
    return job.model, queue


@contextmanager
def _open_review(options: ModelAppOptions, posts_path: Path) -> Iterator[tuple[StanceModel, ReviewQueue]]:
    """Lock the corrections, and yield the result of `_load_model_and_build_review_queue`."""
    corrections_path = options.corrections_path or Path(f"corrections-{posts_path.name.partition('.')[0]}.csv")
    with lock_correction_file(corrections_path, posts_path):
        model, queue = _load_model_and_build_review_queue(options, posts_path, corrections_path)
        log.info("Corrections go to %s", corrections_path)
        yield model, queue


def _pack_encoder_weights(model: StanceModel, posts: Posts) -> None:
    """Pack the weights of the encoders for the language of `posts`, including a cascade's fallback encoders."""
    for _, language_model in model.split_by_language(posts):
        for predictor in language_model.predictors:
            predictor.pack_weights()


def _warm_up_model(worker: ModelWorker) -> None:
    """Load and pack the weights now, so that a failure stops the command and no request waits for them."""
    if not worker.model.uses_server:
        target = next(iter(worker.model.trained_targets), "this")
        posts = Posts.from_texts(["This is the first post that the model reads."], [target])
        worker.submit(partial(_pack_encoder_weights, worker.model, posts)).result()
        worker.submit_posts(posts, worker.model.copy_without_language_check()).result()


@contextmanager
def open_model_app(options: ModelAppOptions, token: str | None) -> Iterator[FastAPI]:
    """Load the model, predict any posts to review, and yield the application.

    Raises:
        StanceError: The model or the posts cannot be read, or the corrections cannot be written.
    """
    read_options = options.read_options
    if isinstance(read_options.labels, dict):
        raise StanceError(f"--labels must be a list like FAVOR,AGAINST, got the mapping {read_options.labels}.")
    if read_options.codebook and not is_zero_shot(options.run):
        raise StanceError("--codebook is for zero-shot. A trained model keeps its own codebook.")
    if options.language:
        parse_language(options.language, LANGUAGE_OPTION)
    with ExitStack() as stack:
        routers = []
        pages = {"/": "predict.html"}
        if options.posts_path:
            model, review_queue = stack.enter_context(_open_review(options, options.posts_path))
            routers.append(
                create_review_router(review_queue, _build_retrain_command(options, review_queue.corrections.path))
            )
            pages["/review"] = "review.html"
        else:
            model = _load_model(options)
            if read_options.labels:
                model.restrict_labels(read_options.labels)
            for target in read_options.explicit_targets:
                model.match_target(target)
        upload_directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="stancelab-uploads-")))
        worker = stack.enter_context(closing(ModelWorker(model, options.load_options.device)))
        job_queue = stack.enter_context(closing(FileJobQueue(worker, upload_directory)))
        _warm_up_model(worker)
        defaults = RequestDefaults(read_options.explicit_targets, options.language)
        name = options.run if is_zero_shot(options.run) else expand_user_path(options.run).resolve().name
        routers.append(create_prediction_router(worker, name, defaults, has_review=options.posts_path is not None))
        routers.append(create_file_router(job_queue, defaults))
        yield create_app(routers, pages, token)
