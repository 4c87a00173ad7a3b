"""Lists predictions to review, and saves their corrections."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, ConfigDict, Field

from stancelab.server.schemas import LabelUpdate, Name
from stancelab.study.review_queue import ReviewCounts, ReviewFilter, ReviewPage, ReviewPost, ReviewQueue, ReviewStatus

MAX_PAGE_SIZE = 200
MAX_SEARCH_CHARACTERS = 200


class ReviewDescription(BaseModel):
    """What is reviewed, and where the corrections go."""

    posts_file: str
    corrections_file: str
    targets: list[str]
    retrain_command: str


class PostQuery(BaseModel):
    """A filter, and a range of its results. An empty filter selects all."""

    model_config = ConfigDict(extra="forbid")

    target: Name = ""
    prediction: Name = ""
    status: ReviewStatus | None = None
    search: str = Field("", max_length=MAX_SEARCH_CHARACTERS, description="Words that the text must all contain.")
    start: int = Field(0, ge=0, description="The `next_start` of the previous page.")
    limit: int = Field(30, ge=1, le=MAX_PAGE_SIZE)


class SavedCorrection(BaseModel):
    """The state that is now on disk."""

    post: ReviewPost
    counts: ReviewCounts


def create_review_router(queue: ReviewQueue, retrain_command: str) -> APIRouter:
    """Return the routes under /review."""
    router = APIRouter(prefix="/review")

    @router.get("/description")
    def describe_review() -> ReviewDescription:
        """Name the files, and the command that retrains."""
        return ReviewDescription(
            posts_file=queue.source,
            corrections_file=str(queue.corrections.path),
            targets=queue.targets,
            retrain_command=retrain_command,
        )

    @router.get("/posts")
    def find_review_posts(query: Annotated[PostQuery, Query()]) -> ReviewPage:
        """List the predictions, least certain first."""
        post_filter = ReviewFilter(query.target or None, query.prediction or None, query.status, query.search)
        return queue.find_posts(post_filter, query.start, query.limit)

    @router.put("/posts/{index}")
    def save_correction(index: int, update: LabelUpdate) -> SavedCorrection:
        """Save a correction. The response comes once it is on disk."""
        post, counts = queue.set_correction(index, update.key, update.label, update.previous_label)
        return SavedCorrection(post=post, counts=counts)

    return router
