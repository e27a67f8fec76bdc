import json
import signal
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
from tests.annotations.support import MARKER, answer, read_jsonl, write_jsonl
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


def ask(url, data, overwrite=False, **settings):
    endpoint = Endpoint(url, "m", first_pause=0.001, **settings)
    return predict(endpoint, data, PROMPTER, data.with_name("out.jsonl"), overwrite=overwrite)


def arguments(data, *options):
    files = [f"--data={data}", f"--output={data.with_name('out.jsonl')}"]
    return ["predict", "--model=m", "--codebook=pv-miner", "--template={{ text }}", *files, *options]


def command(data, *options):
    with pytest.raises(SystemExit) as caught:
        main(arguments(data, *options))
    return caught.value.code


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


def test_null_content_is_no_answer_unless_the_tokens_ran_out(data):
    odd = {"1": completion(None), "2": completion(None, "length")}
    with (
        serve(lambda text, *_: odd.get(text[-1], completion("first"))) as url,
        pytest.raises(UserError, match=r"1 message.*on 1: the reply's `content` is null"),
    ):
        ask(url, data, concurrency=1)
    with serve(lambda *_: completion("second")) as url:
        assert [one[:2] for one in ask(url, data)] == [("first", 0), ("second", 0), ("", 1), *[("first", 0)] * 3]


def test_overwrite_keeps_no_reply_of_another_server_even_when_it_is_stopped(data):
    with serve(lambda *_: completion("old")) as url:
        ask(url, data)
    with serve(lambda *_: (404, {})) as url:
        with pytest.raises(UserError, match="status 404"):
            ask(url, data, overwrite=True)
        assert [reply.output for reply in ask(url, data)] == ["old"] * 6
    with (
        serve(lambda text, *_: completion("new") if text[-1] < "2" else (404, {})) as url,
        pytest.raises(UserError, match="without --overwrite"),
    ):
        ask(url, data, overwrite=True, concurrency=1)
    with serve(lambda *_: completion("restarted")) as url:
        assert [reply.output for reply in ask(url, data)] == ["new"] * 2 + ["restarted"] * 4


@pytest.mark.parametrize(
    "refusal", [(400, "The maximum context length is 8 tokens"), (500, "exceeds the context size"), (413, "")]
)
def test_a_long_message_stops_no_other_and_can_be_skipped(data, capsys, refusal):
    asked = []

    def respond(text, *_):
        asked.append(text[-1])
        return (refusal[0], {"error": refusal[1] + text}) if text.endswith("1") else completion("fine")

    with serve(respond) as url:
        error = command(data, f"--endpoint={url}", "--batch-size=1", "--retries=1")
        assert ("failed on 1" in error, "--skip-too-long" in error, asked) == (True, True, [*"012345"])
        assert command(data, f"--endpoint={url}", "--skip-too-long") == 0
    assert asked[6:] == ["1"]
    assert [row["cut_off"] for row in read_jsonl(data.with_name("out.jsonl"))] == [at == 1 for at in range(6)]
    assert MARKER not in error + "".join(capsys.readouterr())


def test_ctrl_c_ends_the_job_while_requests_are_open(data):
    waiting, release = threading.Event(), threading.Event()

    def respond(*_):
        waiting.set()
        release.wait()

    script = "import signal; signal.signal(2, signal.default_int_handler); import pvminer_fast.cli as c; c.main()"
    with serve(respond) as url:
        job = subprocess.Popen([sys.executable, "-c", script, *arguments(data, f"--endpoint={url}")], env=environment())
        try:
            assert waiting.wait(120)
            job.send_signal(signal.SIGINT)
            assert job.wait(30) == 130
        finally:
            release.set()
            job.kill()


def test_a_caller_that_stops_hangs_up_on_the_server(data):
    with socket.create_server(("127.0.0.1", 0)) as port:
        endpoint = Endpoint(f"http://127.0.0.1:{port.getsockname()[1]}/v1", "m")
        replies = endpoint.replies(read_messages(data, None)[:2], PROMPTER)
        (first := threading.Thread(target=next, args=[replies])).start()
        with port.accept()[0] as answered, port.accept()[0] as held:
            for line in (answered, held):
                line.settimeout(30)
                request = b""
                while not request.endswith(b"}"):
                    request += line.recv(4096)
            answered.sendall(b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps(completion("")[1]).encode())
            answered.close()
            first.join()
            replies.close()
            assert held.recv(1) == b""


@pytest.mark.parametrize(
    ("option", "served", "named"),
    [
        ("--precision=fp32", True, "--precision needs a local model"),
        ("--no-drafts", True, "--no-drafts needs a local model"),
        ("--kernels=torch", True, "--kernels needs a local model"),
        ("--workers=2", True, "--workers needs a local model"),
        ('--extra-body={"messages": []}', True, "cannot set `messages`"),
        ('--extra-body={"stream": true}', True, "cannot set `stream`"),
        ('--extra-body={"top_k": 1}', False, "--extra-body needs --endpoint"),
        ("--retries=5", False, "--retries needs --endpoint"),
        ("--timeout=1", False, "--timeout needs --endpoint"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(data, option, served, named):
    with serve(lambda *_: completion("")) as url:
        assert named in command(data, option, *[f"--endpoint={url}"] * served)


def test_invalid_triples_are_marked_and_counted(tmp_path, capsys):
    data = write_jsonl(tmp_path / "data.jsonl", [{"text": "Please call me", "TO_PAT_YN": "N"}])
    expected = {
        ("CareCoordinationPatient", "None", "call me"): [],
        ("Phone", "None", "call"): ["unknown_code"],
        ("SDOH", "signoff", "call"): ["wrong_sub_code"],
        ("CareCoordinationProvider", "None", "write"): ["wrong_direction", "span_not_in_message"],
        ("CareCoordinationPatient", "None", "please"): ["span_not_verbatim"],
        ("CareCoordinationPatient", "None", ""): ["span_not_in_message"],
    }
    with serve(lambda *_: completion(answer(*expected))) as url:
        assert command(data, f"--endpoint={url}") == 0
    (row,) = read_jsonl(tmp_path / "out.jsonl")
    assert [(one["valid"], one["problems"]) for one in row["triples"]] == [(not one, one) for one in expected.values()]
    assert "5 of 6 triples invalid (2 span_not_in_message, 1 unknown_code" in capsys.readouterr().out.splitlines()[-1]


@pytest.mark.slow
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
