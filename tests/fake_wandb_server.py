"""A fake W&B server on loopback, with the part of the API that `wandb sweep`, `wandb agent` and a run call."""

import gzip
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

import yaml

ENTITY = "lab"
SWEEP_ID = "sweep1"
RUN_ID = "trial1"


@dataclass
class ReceivedRun:
    """What the server has received about one run."""

    project: str | None = None
    sweep_id: str | None = None
    config: dict = field(default_factory=dict)
    summary: dict = field(default_factory=dict)
    exit_code: int | None = None


def _get_first_value(search_space):
    if "values" in search_space:
        return search_space["values"][0]
    return search_space.get("value", search_space.get("min"))


class _RequestHandler(BaseHTTPRequestHandler):
    def _read_body(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body

    def _send_json(self, content):
        body = json.dumps(content).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_POST(self):
        body = self._read_body()
        if self.path == "/graphql":
            self._send_json({"data": self.server.answer_query(**json.loads(body))})
            return
        if self.path.endswith("/file_stream"):
            self.server.receive_stream(json.loads(body))
        self._send_json({})

    def do_PUT(self):
        self.server.uploaded_files[unquote(self.path.removeprefix("/upload/"))] = self._read_body()
        self._send_json({})

    def log_message(self, *arguments):
        pass


class FakeWandbServer(ThreadingHTTPServer):
    """A server with one sweep of one trial, which has each parameter's first value, and `trial_parameters`."""

    def __init__(self, trial_parameters):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.trial_parameters = trial_parameters
        self.sweep_config = None
        self.sweep_project = None
        self.run = ReceivedRun()
        self.uploaded_files = {}
        self._has_sent_trial = False

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def answer_query(self, query, variables=None, **_):
        """Return the `data` of a GraphQL query, by its name. It is empty for a query about optional features."""
        operation = re.search(r"(?:query|mutation)\s+(\w+)", query)[1]
        method = getattr(self, "_answer_" + re.sub(r"(?<!^)(?=[A-Z])", "_", operation).lower(), None)
        return method(variables or {}) if method else {}

    def receive_stream(self, message):
        """Record the summary and the exit code in a message of a run's file stream."""
        if summary := message.get("files", {}).get("wandb-summary.json"):
            self.run.summary = json.loads(summary["content"][-1])
        if message.get("complete"):
            self.run.exit_code = message["exitcode"]

    def _describe_project(self, name):
        return {"id": "project", "name": name, "entity": {"id": "entity", "name": ENTITY}}

    def _answer_viewer(self, variables):
        return {"viewer": {"id": "user", "entity": ENTITY, "username": ENTITY, "flags": "{}", "teams": {"edges": []}}}

    def _answer_upsert_sweep(self, variables):
        self.sweep_config = yaml.safe_load(variables["config"])
        self.sweep_project = variables["projectName"]
        sweep = {"name": SWEEP_ID, "project": self._describe_project(self.sweep_project)}
        return {"upsertSweep": {"sweep": sweep, "configValidationWarnings": []}}

    def _answer_sweep_with_runs(self, variables):
        if (variables["project"], variables["sweep"]) != (self.sweep_project, SWEEP_ID):
            return {"project": None}
        return {"project": {"sweep": {"config": yaml.safe_dump(self.sweep_config), "runs": {"edges": []}}}}

    def _answer_create_agent(self, variables):
        return {"createAgent": {"agent": {"id": "agent"}}}

    def _answer_heartbeat(self, variables):
        commands = []
        if not self._has_sent_trial:
            self._has_sent_trial = True
            parameters = {key: _get_first_value(space) for key, space in self.sweep_config["parameters"].items()}
            arguments = {key: {"value": value} for key, value in (parameters | self.trial_parameters).items()}
            commands = [{"type": "run", "run_id": RUN_ID, "program": self.sweep_config["program"], "args": arguments}]
        return {"agentHeartbeat": {"agent": {"id": "agent"}, "commands": json.dumps(commands)}}

    def _answer_upsert_bucket(self, variables):
        self.run.project = variables.get("project") or self.run.project
        self.run.sweep_id = variables.get("sweep") or self.run.sweep_id
        self.run.config |= {key: entry["value"] for key, entry in json.loads(variables.get("config") or "{}").items()}
        bucket = {"id": "bucket", "name": RUN_ID, "project": self._describe_project(self.run.project)}
        return {"upsertBucket": {"bucket": bucket, "inserted": True}}

    def _answer_create_run_files(self, variables):
        files = [{"name": name, "uploadUrl": f"{self.url}/upload/{quote(name)}"} for name in variables["files"]]
        return {"createRunFiles": {"runID": RUN_ID, "uploadHeaders": [], "files": files}}

    def _answer_artifact_type(self, variables):
        return {"project": None}

    def _answer_create_artifact(self, variables):
        # A table is also logged as an artifact. W&B uploads no files for one that the server says it already has.
        artifact = {"id": "artifact", "state": "COMMITTED", "artifactSequence": {"latestArtifact": None}}
        return {"createArtifact": {"artifact": artifact}}
