"""Shows a coder's posts, and saves their labels. No route here has a model."""

import tempfile
from pathlib import Path

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field

from stancelab.server.schemas import LabelUpdate
from stancelab.study.coding_task import CodingPost, CodingProgress, CodingTask

MAX_NOTES_CHARACTERS = 10_000
_WORKBOOK_MEDIA_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"


class CodingDescription(BaseModel):
    """The coder's task, with its codebook."""

    coder: str
    workbook_file: str
    log_file: str
    classes: list[str]
    definitions: dict[str, str]
    stances: list[int] | None = Field(description="For each label: 0 for favor, 1 against, 2 none. null for others.")
    progress: CodingProgress


class CodingState(BaseModel):
    """One post, and the progress, as they are on disk."""

    post: CodingPost
    progress: CodingProgress


class CodingUpdate(LabelUpdate):
    """A new label, and perhaps new notes."""

    notes: str | None = Field(None, max_length=MAX_NOTES_CHARACTERS, description="null keeps the notes.")


def create_coding_router(task: CodingTask) -> APIRouter:
    """Return the routes under /coding."""
    router = APIRouter(prefix="/coding")

    @router.get("/description")
    def describe_coding_task() -> CodingDescription:
        """Give the codebook and the progress."""
        progress = task.get_progress()
        label_set = task.label_set
        return CodingDescription(
            coder=task.workbook_path.stem,
            workbook_file=str(task.workbook_path),
            log_file=str(task.log_path),
            classes=list(label_set.names),
            definitions=label_set.definitions,
            stances=list(label_set.stances) if label_set.stances else None,
            progress=progress,
        )

    @router.get("/posts/{index}")
    def get_coding_post(index: int) -> CodingState:
        """Give the post at this position, from 0, in the drawn order."""
        return CodingState(post=task.get_post(index), progress=task.get_progress())

    @router.put("/posts/{index}")
    def save_label(index: int, update: CodingUpdate) -> CodingState:
        """Save a label. The response comes once it is on disk."""
        post = task.set_label(index, update.key, update.label, update.previous_label, update.notes)
        return CodingState(post=post, progress=task.get_progress())

    @router.get("/workbook", response_class=Response, responses={200: {"content": {_WORKBOOK_MEDIA_TYPE: {}}}})
    def download_workbook() -> Response:
        """Send a copy of the workbook with the labels filled in."""
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "labelled.xlsx")
            task.export_workbook(path)
            headers = {"Content-Disposition": "attachment"}
            return Response(path.read_bytes(), media_type=_WORKBOOK_MEDIA_TYPE, headers=headers)

    return router
