"""Runs `stancelab serve` on a free port of loopback, in a thread or in a process, and makes its inputs."""

import re
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import contextmanager
from unittest import mock

import httpx
import numpy as np

from stancelab.cli import main
from stancelab.server import listener

TARGET = "Trams"
KEYWORD_BY_LABEL = {"FAVOR": "love", "AGAINST": "hate", "NONE": "saw"}
# Text repair removes the usual HTML tags, and leaves this one.
MARKUP_TEXT = "I love <tram onclick=alert(1)>the tram</tram>"
CHINESE_TEXT = "我支持修建有轨电车，出行方便多了。"
ARABIC_TEXT = "أنا ضد الترام الجديد في المدينة!"
_FILLER_SENTENCE = "the new tram line in our town this morning was full of people going to work and school again today"
_TIMEOUT_SECONDS = 120


def make_rows(row_count, seed=0, target=TARGET):
    """Return distinct English posts, each with one keyword that determines its label."""
    rng = np.random.default_rng(seed)
    rows = []
    for index in range(row_count):
        label = str(rng.choice(list(KEYWORD_BY_LABEL)))
        text = " ".join(["I", KEYWORD_BY_LABEL[label], *rng.choice(_FILLER_SENTENCE.split(), 8)])
        rows.append({"id": f"{seed}-{index}", "target": target, "text": text, "stance": label})
    return rows


def make_unlabelled_rows(row_count, seed=1, target=TARGET):
    return [{name: row[name] for name in ("id", "target", "text")} for row in make_rows(row_count, seed, target)]


def get_true_label(text):
    return next((label for label, keyword in KEYWORD_BY_LABEL.items() if keyword in text.split()), "NONE")


def wait_until(condition):
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


@contextmanager
def serve_in_thread(*argv):
    """Yield an HTTP client of the command, which runs in this process."""
    startup_future = Future()

    def run_server(app, server_socket):
        server = listener.create_server(app)
        startup_future.set_result((server, server_socket.getsockname()[1]))
        server.run([server_socket])

    def run_command():
        try:
            main(["serve", *map(str, argv), "--port", "0"])
        finally:
            if not startup_future.done():
                startup_future.set_exception(AssertionError("The server did not start."))

    thread = threading.Thread(target=run_command)
    with mock.patch.object(listener, "run_server", run_server):
        thread.start()
        server, port = startup_future.result(_TIMEOUT_SECONDS)
    try:
        base_url = f"http://127.0.0.1:{port}"
        with httpx.Client(base_url=base_url, timeout=_TIMEOUT_SECONDS, trust_env=False, verify=False) as client:
            yield client
    finally:
        server.should_exit = True
        thread.join()


class ServerProcess:
    """The command as a user starts it. `url` is the one that it prints."""

    def __init__(self, *argv, port=0, cwd=None):
        command = [sys.executable, "-m", "stancelab", "serve", *map(str, argv), "--port", str(port)]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, encoding="utf-8", cwd=cwd)
        lines = []
        for line in self.process.stderr:
            lines.append(line)
            if match := re.match(r"Open (http://127\.0\.0\.1:(\d+)\S*) ", line):
                self.url = match[1]
                self.port = int(match[2])
                return
        raise AssertionError("".join(lines))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stderr.close()


def put_label(client, route_name, post, label, **fields):
    """Send a label update as the page does. `route_name` is `review` or `coding`."""
    previous_label = post["correction" if route_name == "review" else "label"]
    body = {"key": post["key"], "label": label, "previous_label": previous_label, **fields}
    return client.put(f"/{route_name}/posts/{post['index']}", json=body)


def run_job(client, content, **options):
    """Upload a file, and return its job's final status."""
    job_id = client.post("/files", params=options, content=content).json()["id"]
    wait_until(lambda: client.get(f"/files/{job_id}").json()["state"] in ("done", "failed"))
    return client.get(f"/files/{job_id}").json()
