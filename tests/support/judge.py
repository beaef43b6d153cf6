"""A stand-in for the judge of `group_judge`. It grades an episode by the length of its last message."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def grades_by_length(body):
    content = body["messages"][1]["content"]
    case = json.loads(content if isinstance(content, str) else content[0]["text"])
    lengths = {label: len(messages[-1]["content"]) for label, messages in case["episodes"].items()}
    return {label: {"reason": f"{length} long", "score": min(length, 100)} for label, length in lengths.items()}


@contextlib.contextmanager
def serving():
    """Yields its URL, and the list of the requests that it gets."""
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            bodies.append(body)
            self.send_response(200)
            self.end_headers()
            message = {"content": json.dumps(grades_by_length(body))}
            self.wfile.write(json.dumps({"choices": [{"message": message}]}).encode())

        def log_message(self, *_):
            """Keeps the tests' output clean."""

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", bodies
        finally:
            server.shutdown()
