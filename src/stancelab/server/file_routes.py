"""Uploads a file, reports the progress of its labelling, and sends the result."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request
from fastapi.responses import FileResponse
from pydantic import BaseModel, ConfigDict, Field

from stancelab.errors import ConflictError, StanceError
from stancelab.inference.file_jobs import FileJobQueue, JobState
from stancelab.server.prediction_routes import RequestDefaults
from stancelab.server.schemas import Name
from stancelab.tables.read_options import ReadOptions

MAX_UPLOAD_BYTES = 2 * 10**9
_COLUMN_ROLES = ("text", "target", "id", "context", "parent")
_BINARY_CONTENT = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}


class UploadOptions(BaseModel):
    """The options of `stancelab predict`. An empty one is detected."""

    model_config = ConfigDict(extra="forbid")

    name: str = Field("posts", max_length=255, description="The file's name, whose suffix may tell its format.")
    format: Literal["csv", "tsv", "xlsx", "jsonl", "parquet"] = Field("csv", description="Of the labelled file.")
    explain: bool = False
    target: list[Name] = Field([], description="May be repeated. The default is the server's `--target`.")
    language: Name = ""
    text_column: Name = ""
    target_column: Name = ""
    id_column: Name = ""
    context_column: Name = ""
    parent_column: Name = ""
    sheet: Name = ""
    encoding: Name = ""


class JobStatus(BaseModel):
    """The progress of one file's labelling job."""

    model_config = ConfigDict(from_attributes=True)

    id: str
    name: str
    state: JobState
    row_count: int
    labelled_count: int = Field(description="The rows that are done.")
    unlabelled_count: int = Field(description="Of those, the rows without a prediction. Known at the end.")
    notes: list[str] = Field(description="What `stancelab predict` would print, such as which columns were read.")
    error: str | None


def create_file_router(job_queue: FileJobQueue, defaults: RequestDefaults) -> APIRouter:
    """Return the routes under /files."""
    router = APIRouter(prefix="/files")

    @router.post(
        "",
        status_code=202,
        max_body_size=MAX_UPLOAD_BYTES,
        openapi_extra={"requestBody": {"required": True, "content": _BINARY_CONTENT}},
    )
    async def upload_file(options: Annotated[UploadOptions, Query()], request: Request) -> JobStatus:
        """Start to label the table that is the body of the request, in any format that `stancelab predict` reads."""
        targets = [target for target in options.target or defaults.targets if target.strip()]
        read_options = ReadOptions.from_arguments(
            columns={role: getattr(options, f"{role}_column") for role in _COLUMN_ROLES},
            encoding=options.encoding,
            sheet=options.sheet,
            target=targets or None,
        )
        language = options.language or defaults.language
        job = job_queue.create_job(options.name, f".{options.format}", read_options, options.explain, language)
        try:
            with job.input_path.open("wb") as file:
                async for chunk in request.stream():
                    file.write(chunk)
                if not file.tell():
                    raise StanceError(f"{options.name} is empty. The body of the request must be the file.")
        except BaseException:
            job_queue.delete_job(job.id)
            raise
        job_queue.start_job(job)
        return JobStatus.model_validate(job)

    @router.get("/{job_id}")
    async def get_job_status(job_id: str) -> JobStatus:
        """Report the job's progress."""
        return JobStatus.model_validate(job_queue.get_job(job_id))

    @router.get("/{job_id}/output", response_class=FileResponse, responses={200: {"content": _BINARY_CONTENT}})
    async def download_output(job_id: str) -> FileResponse:
        """Send the file that `stancelab predict --confidence` would write."""
        job = job_queue.get_job(job_id)
        if job.state != JobState.DONE:
            raise ConflictError(job.error or f"The job is {job.state}, and has no output yet.")
        return FileResponse(job.output_path, media_type="application/octet-stream", filename=job.output_name)

    @router.delete("/{job_id}", status_code=204)
    def delete_job(job_id: str) -> None:
        """Stop the job, and remove its files."""
        job_queue.delete_job(job_id)

    return router
