import json
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from pvminer_fast.annotations.codebook import Codebook
from pvminer_fast.annotations.messages import read_messages
from pvminer_fast.annotations.predictions import Reply
from pvminer_fast.annotations.prompts import Prompter
from pvminer_fast.cli import main
from pvminer_fast.errors import UserError
from pvminer_fast.inference.endpoint import Endpoint
from pvminer_fast.inference.predict import predict
from pvminer_fast.training.export import export
from tests.annotations.support import MARKER, read_jsonl, write_jsonl
from tests.support.launch import environment, free_port

PROMPTER = Prompter(Codebook.load("pv-miner"), "{{ text }}")


def completion(text, reason="stop"):
    return 200, {"choices": [{"message": {"content": text}, "finish_reason": reason}]}


@contextmanager
def serve(respond):
    """A server on this machine that answers `respond(text, request, headers)`, or hangs up if that is None."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if response := respond(request["messages"][-1]["content"], request, self.headers):
                self.send_response(response[0])
                self.send_header("Location", self.path)
                self.end_headers()
                self.wfile.write(json.dumps(response[1]).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


@pytest.fixture
def data(tmp_path):
    return write_jsonl(tmp_path / "data.jsonl", [{"id": index, "text": f"{MARKER} {index}"} for index in range(6)])


def ask(url, data, **settings):
    return predict(Endpoint(url, "m", first_pause=0.001, **settings), data, PROMPTER, data.with_name("out.jsonl"))


def test_passing_failures_are_retried_and_cut_offs_counted(data):
    failures = [(503, {}), None, (429, {}), (200, "not a completion"), completion("half", "abort")]
    left = {f"{MARKER} {index}": list(failures) for index in range(6)}
    with serve(
        lambda text, *_: left[text].pop() if left[text] else completion(text, "length" if "2" in text else "stop")
    ) as url:
        assert ask(url, data) == [Reply(f"{MARKER} {index}", index == 2) for index in range(6)]


def test_requests_are_greedy_carry_the_key_and_keep_to_the_concurrency(data):
    together, under_way, seen = threading.Barrier(3, timeout=30), [], []

    def respond(text, request, headers):
        under_way.append(text)
        together.wait()
        seen.append((len(under_way), request["temperature"], request["top_k"], headers["Authorization"]))
        together.wait()
        under_way.remove(text)
        return completion(text)

    with serve(respond) as url:
        ask(url, data, concurrency=3, api_key="made-up", extra_body={"top_k": 1})
    assert seen == [(3, 0, 1, "Bearer made-up")] * 6


@pytest.mark.parametrize(("status", "tries"), [(500, 3), (400, 1), (307, 1)])
def test_a_lasting_failure_stops_without_the_text_and_the_job_continues(data, capsys, status, tries):
    asked = []

    def respond(text, *_):
        asked.append(text[-1])
        return (status, {"error": text}) if text.endswith("2") and len(asked) <= 2 + tries else completion(text)

    with serve(respond) as url:
        with pytest.raises(UserError, match=f"failed on 2: status {status}") as caught:
            ask(url, data, concurrency=1, retries=2)
        assert asked == ["0", "1", *"2" * tries]
        assert len(ask(url, data)) == 6
    assert sorted(asked[2 + tries :]) == [*"2345"]
    assert MARKER not in str(caught.value) + "".join(capsys.readouterr())


@pytest.mark.parametrize(("listening", "cause"), [(False, "ConnectionRefusedError"), (True, "TimeoutError")])
def test_a_dead_or_silent_server_is_reported(data, listening, cause):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listening:
            port.listen(32)
        with pytest.raises(UserError, match=cause):
            ask(f"http://127.0.0.1:{port.getsockname()[1]}/v1", data, retries=1, timeout=0.1)


@pytest.mark.parametrize(
    "url", ["127.0.0.1:8000", "file:///v1", "http://user:secret@127.0.0.1/v1", "http://127.0.0.1:port"]
)
def test_a_bad_address_is_refused(url):
    with pytest.raises(UserError, match="must look like"):
        Endpoint(url, "m")


def test_transformers_serve_gives_an_exported_models_local_replies(tiny_llama, tmp_path):
    for package in ("fastapi", "openai", "uvicorn"):
        pytest.importorskip(package)
    export(str(tiny_llama), model := tmp_path / "model")
    data = write_jsonl(tmp_path / "data.jsonl", [message.as_row() for message in read_messages("sample", None)[:4]])
    port = free_port()
    command = [
        "-m",
        "transformers.cli.transformers",
        "serve",
        model,
        "--host=127.0.0.1",
        f"--port={port}",
        "--dtype=float32",
    ]
    common = [
        "predict",
        f"--data={data}",
        "--codebook=pv-miner",
        "--max-new-tokens=8",
        "--system=Be brief.",
        "--template=Label: {{ text }}",
    ]
    with subprocess.Popen([sys.executable, *command], env=environment()) as server:
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.2)
            for name, options in {
                "served": [f"--model={model}", f"--endpoint=http://127.0.0.1:{port}/v1", "--retries=0"],
                "local": [f"--model={tiny_llama}", "--precision=fp32"],
            }.items():
                with pytest.raises(SystemExit, match=r"^0$"):
                    main([*common, *options, f"--output={tmp_path / name}"])
        finally:
            server.kill()
    served, local = (
        [(row["output"].strip(), row["cut_off"]) for row in read_jsonl(tmp_path / name)] for name in ("served", "local")
    )
    assert served == local
    assert len(set(served)) > 1
