"""POST /predict, and the description of the model."""

import asyncio
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, BeforeValidator, Field
from starlette.requests import ClientDisconnect

from stancelab.core.posts import Posts
from stancelab.core.predictions import FailureCause, Predictions
from stancelab.errors import OverloadError, StanceError
from stancelab.inference.inputs import convert_to_posts
from stancelab.inference.model_worker import ModelWorker
from stancelab.inference.stance_model import StanceModel
from stancelab.server.schemas import MAX_BODY_BYTES, Name, RequestBody
from stancelab.tables.read_options import ColumnHints
from stancelab.tables.table import MAX_TEXT_CHARACTERS

MAX_TEXTS = 10_000
MAX_EXPLAINED_TEXTS = 100
MAX_WAITING_REQUESTS = 256


def _wrap_string_in_list(value: Any) -> Any:
    """Return a string as a list of one. R writes a vector of length one as a string."""
    return [value] if isinstance(value, str) else value


# The length is checked with that of every other post. A constraint here would also reject a lone surrogate.
Text = Annotated[str, Field(json_schema_extra={"maxLength": MAX_TEXT_CHARACTERS})]
_TextList = Annotated[list[Text | None], Field(max_length=MAX_TEXTS, fail_fast=True)]
_NameList = Annotated[list[Name], Field(max_length=MAX_TEXTS, fail_fast=True)]
Texts = Annotated[_TextList, BeforeValidator(_wrap_string_in_list, json_schema_input_type=_TextList | Text)]
Names = Annotated[_NameList, BeforeValidator(_wrap_string_in_list, json_schema_input_type=_NameList | Name)]


class PredictRequest(RequestBody):
    """Posts to label."""

    texts: Texts = Field(description="The posts, or one post.", examples=[["Never going back to the office!"]])
    target: Names | None = Field(None, description="One target for all posts, or one for each.")
    targets: Names | None = Field(None, description="In place of `target`: each post is labelled for each of these.")
    context: Texts | None = Field(None, description="What the posts reply to: one text for all, or one for each.")
    language: Name | None = Field(None, description="The posts' language, such as `en`, in place of identifying it.")
    explain: bool = Field(False, description=f"Add `explanations`, for up to {MAX_EXPLAINED_TEXTS} posts.")
    evidence: bool = Field(False, description="Add `evidence`, without the slower `explanations`.")


class WordEffect(BaseModel):
    """How far the log-odds of the post's label fall without this word or phrase."""

    text: str
    effect: float


class Explanation(BaseModel):
    """What decided one post's label."""

    words: list[WordEffect]


class PredictResponse(BaseModel):
    """Each list but `classes` and `warnings` has an entry for each post, or for each post and target."""

    labels: list[str | None] = Field(description="The most probable label, or null for a post without a prediction.")
    probabilities: list[list[float | None]] = Field(description="A row for each post, in the order of `classes`.")
    classes: list[str] = Field(description="All labels of the model.")
    errors: list[str | None] = Field(description="Why a post has no prediction.")
    targets: list[str] | None = Field(default=None, description="Each entry's target, if every post has several.")
    explanations: list[Explanation] | None = None
    evidence: list[str | None] | None = Field(default=None, description="The passage that decided a long post.")
    warnings: list[str] | None = None


class ModelDescription(BaseModel):
    """The model that is served."""

    name: str
    classes: list[str]
    definitions: dict[str, str] = Field(description="From the codebook, by label.")
    stances: list[int] | None = Field(description="For each label: 0 for favor, 1 against, 2 none. null for others.")
    targets: list[str] = Field(description="The targets that it was trained on.")
    accepts_any_target: bool
    default_targets: list[str]
    uses_context: bool
    uses_windows: bool = Field(description="Whether it gives `evidence` for a long post.")
    has_review: bool


@dataclass(frozen=True)
class RequestDefaults:
    """The command's options, for requests that give none of their own."""

    targets: tuple[str, ...]
    language: str | None


def _unwrap_single_value(values: list[Any] | None) -> Any:
    return values[0] if values and len(values) == 1 else values


def _read_posts(body: PredictRequest, defaults: RequestDefaults) -> Posts:
    """Return a row for each post, or for each post and target, or raise StanceError if they exceed a limit."""
    targets = body.targets
    if targets is None and not body.target:
        targets = list(defaults.targets) or None
    target_count = len(targets or [None])
    row_count = len(body.texts) * target_count
    max_row_count = MAX_EXPLAINED_TEXTS if body.explain else MAX_TEXTS
    if row_count > max_row_count:
        condition = " with explain" if body.explain else ""
        raise StanceError(f"A request{condition} takes up to {max_row_count:,} texts times targets, got {row_count:,}.")
    target = _unwrap_single_value(body.target or None)
    posts = convert_to_posts(body.texts, target, ColumnHints(), _unwrap_single_value(body.context), targets)
    character_count = sum(map(len, posts.texts)) + sum(map(len, posts.contexts))
    if character_count > MAX_BODY_BYTES:
        raise StanceError(
            f"A request takes up to {MAX_BODY_BYTES:,} characters, with each text and context counted for each of its "
            f"rows, got {character_count:,}."
        )
    return posts


def _describe_failure(predictions: Predictions, row_index: int) -> str:
    failure = predictions.failures.get(row_index)
    if failure is None:
        return "The post has no text."
    if failure.cause == FailureCause.LANGUAGE:
        return f"The model cannot read the post's language: {failure.detail}."
    return failure.detail


def _add_predictions(response: PredictResponse, predictions: Predictions) -> None:
    for row_index, (label, probabilities) in enumerate(
        zip(predictions.predicted_names, predictions.probabilities.tolist(), strict=True)
    ):
        response.labels.append(label or None)
        response.probabilities.append(probabilities if label else [None] * len(probabilities))
        response.errors.append(None if label else _describe_failure(predictions, row_index))


async def _raise_if_disconnected(request: Request) -> None:
    """Raise `ClientDisconnect` if the client has closed the connection."""
    if await request.is_disconnected():
        raise ClientDisconnect


def create_prediction_router(worker: ModelWorker, name: str, defaults: RequestDefaults, has_review: bool) -> APIRouter:
    """Return the routes that run the model of `worker` on posts in a request."""
    router = APIRouter()
    model = worker.model
    request_semaphore = asyncio.Semaphore(MAX_WAITING_REQUESTS)

    def validate_request(body: PredictRequest) -> tuple[Posts, StanceModel]:
        posts = _read_posts(body, defaults)
        return posts, worker.select_model(posts, body.language or defaults.language)

    async def explain_post(predictions: Predictions, row_index: int, request_model: StanceModel) -> Explanation:
        post = predictions.posts.select_rows([row_index])
        prediction = Predictions(post, predictions.probabilities[[row_index]], predictions.labels)
        (effects,) = await asyncio.wrap_future(worker.submit(partial(request_model.estimate_word_effects, prediction)))
        return Explanation(words=[WordEffect(text=word, effect=effect) for word, effect in effects])

    async def find_passages(predictions: Predictions, request_model: StanceModel) -> list[str | None]:
        if not request_model.uses_windows:
            return [None] * len(predictions.posts)
        passages = await asyncio.wrap_future(worker.submit(partial(request_model.find_passages, predictions)))
        return [passage or None for passage in passages]

    @router.post("/predict", response_model_exclude_unset=True)
    async def predict_posts(body: PredictRequest, request: Request) -> PredictResponse:
        """Label posts, with the probabilities of `StanceModel.predict_proba`. Concurrent requests share a batch."""
        if request_semaphore.locked():
            raise OverloadError(f"{MAX_WAITING_REQUESTS} requests are already waiting. Send more posts in each.")
        async with request_semaphore:
            posts, request_model = await run_in_threadpool(validate_request, body)
            response = PredictResponse(labels=[], probabilities=[], classes=list(model.labels), errors=[])
            if len(posts) > len(body.texts):
                response.targets = posts.targets
            if posts.has_context and not model.uses_context:
                response.warnings = ["The model cannot use context, and reads each reply alone."]
            if body.explain or body.evidence:
                response.evidence = []
            if body.explain:
                response.explanations = []
            for batch in worker.split_posts(posts):
                if response.labels:
                    await _raise_if_disconnected(request)
                predictions = await asyncio.wrap_future(worker.submit_posts(batch, request_model))
                _add_predictions(response, predictions)
                if response.evidence is not None:
                    response.evidence += await find_passages(predictions, request_model)
                if response.explanations is not None:
                    for row_index in range(len(batch)):
                        await _raise_if_disconnected(request)
                        response.explanations.append(await explain_post(predictions, row_index, request_model))
            return response

    @router.get("/model")
    async def describe_model() -> ModelDescription:
        """Describe the model's labels and targets."""
        label_set = model.label_set
        return ModelDescription(
            name=name,
            classes=list(label_set.names),
            definitions=label_set.definitions,
            stances=list(label_set.stances) if label_set.stances else None,
            targets=model.trained_targets or list(label_set.descriptions),
            accepts_any_target=model.targets is None,
            default_targets=list(defaults.targets),
            uses_context=model.uses_context,
            uses_windows=model.uses_windows,
            has_review=has_review,
        )

    return router
