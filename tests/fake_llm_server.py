"""A fake OpenAI-compatible server on loopback. It classifies by keyword, or returns the responses that a test sets."""

import json
import math
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

# A post with the n-th keyword gets the n-th label. A post with no keyword gets the last label.
_KEYWORDS = ("love", "hate")


@dataclass
class Request:
    """A chat completion request that the server received."""

    path: str
    headers: dict
    body: dict

    def _get_contents(self, role):
        return [message["content"] for message in self.body["messages"] if message["role"] == role]

    def _get_field_values(self, field_name):
        return [re.search(f"^{field_name}: (.*)$", content, re.MULTILINE)[1] for content in self._get_contents("user")]

    @property
    def post(self):
        """Return the text of the post to classify."""
        return self._get_field_values("Post")[-1]

    @property
    def examples(self):
        """Return the few-shot examples as (target, text, answer) tuples."""
        answers = self._get_contents("assistant")
        return list(zip(self._get_field_values("Target"), self._get_field_values("Post"), answers, strict=False))

    @property
    def choices(self):
        """Return the answers that the prompt allows."""
        return self.body["messages"][-1]["content"].rpartition("one of: ")[2].split(", ")

    @property
    def is_constrained(self):
        """Return whether the request has a JSON schema."""
        return "response_format" in self.body


@dataclass
class Response:
    """An HTTP response. A `bytes` body is sent as HTML, and any other body as JSON."""

    body: object
    status: int = 200
    headers: dict = field(default_factory=dict)


# A sentinel that makes the server close the connection without a response.
CLOSE_CONNECTION = Response(None)


def make_error_response(status, message="It went wrong.", **headers):
    """Return an HTTP error that allows a retry after 1 ms."""
    return Response({"error": {"message": message}}, status, {"retry-after-ms": "1", **headers})


def make_token(text, probability=1.0, alternatives=None):
    """Return one token's logprobs entry. `alternatives` maps the other top tokens to their probabilities."""
    probability_by_token = {text: probability, **(alternatives or {})}
    top_logprobs = [{"token": token, "logprob": math.log(value)} for token, value in probability_by_token.items()]
    return {**top_logprobs[0], "top_logprobs": top_logprobs}


def make_completion(text, tokens=None, finish_reason="stop", model="tiny"):
    """Return a chat completion, with logprobs if `tokens` is given."""
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": text},
        "finish_reason": finish_reason,
        "logprobs": {"content": tokens} if tokens else None,
    }
    return Response({"model": model, "choices": [choice]})


def _select_choice(request):
    for keyword, choice in zip(_KEYWORDS, request.choices, strict=False):
        if keyword in request.post:
            return choice
    return request.choices[-1]


def respond_by_keyword(request, logprobs=True):
    """Return a completion that gives the keyword's label a probability of 0.8, and the other labels equal ones."""
    answer = _select_choice(request)
    other_probability = 0.2 / (len(request.choices) - 1)
    alternatives = {choice[0]: other_probability for choice in request.choices if choice[0] != answer[0]}
    tokens = [make_token(answer[0], 0.8, alternatives), make_token(answer[1:])]
    if request.is_constrained:
        tokens = [make_token('{"'), make_token("label"), make_token('": "'), *tokens, make_token('"}')]
    text = "".join(token["token"] for token in tokens)
    return make_completion(text, tokens if logprobs and request.body.get("logprobs") else None)


class _RequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = Request(self.path, {name.lower(): value for name, value in self.headers.items()}, body)
        self.server.requests.append(request)
        response = self.server.respond(request)
        if response is CLOSE_CONNECTION:
            return
        is_json = not isinstance(response.body, bytes)
        content = json.dumps(response.body).encode() if is_json else response.body
        headers = {"Content-Type": "application/json" if is_json else "text/html", **response.headers}
        self.send_response(response.status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


class FakeLlmServer(ThreadingHTTPServer):
    """A running server that records its `requests`. Set `respond` to a function from a `Request` to a `Response`."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests = []
        self.respond = respond_by_keyword
        self._thread = threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True)
        self._thread.start()

    @property
    def posts(self):
        """Return the post of each request so far."""
        return [request.post for request in self.requests]

    def server_close(self):
        """Stop the serving thread, and close the socket."""
        self.shutdown()
        self._thread.join()
        super().server_close()
