"""Prediction through an OpenAI-compatible server, such as vLLM.

`http.client` follows no redirect and uses no proxy, so messages go to the named host only. A server's error can quote
the request, so only its status is shown.
"""

import http.client
import json
import logging
import random
import re
import socket
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from multiprocessing.pool import ThreadPool
from typing import Any
from urllib.parse import urlsplit

from pvminer_fast.annotations.messages import Message
from pvminer_fast.annotations.predictions import Reply
from pvminer_fast.annotations.prompts import Prompter
from pvminer_fast.errors import UserError

log = logging.getLogger(__name__)
_CONNECTIONS = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}
_WORTH_RETRYING = {408, 409, 429, 500, 502, 503, 504}
_LONGEST_PAUSE = 60.0
_REMEDIES = {
    401: "Set PVMINER_API_KEY.",
    403: "Set PVMINER_API_KEY.",
    404: "Check that the address ends in /v1 and that --model is the name that it serves.",
}
_TOO_LONG = re.compile(  # servers share no code for it
    rb"context[ _](length|size|window)|max(imum)?[ _]model[ _]len|(prompt|input) is too long|max_new_tokens` must be <",
    re.IGNORECASE,
)
_FIXED = {"messages": None, "stream": False, "n": 1}  # one whole reply to our prompt is all that is read
_AGAIN = "The same command, without --overwrite, continues from here."


class _Unanswered(UserError):
    """A failure of one message, which need not stop the others."""


class _TooLong(_Unanswered):
    pass


@dataclass
class _Requests:
    """What the requests of one job share."""

    stop: threading.Event = field(default_factory=threading.Event)
    sockets: set[socket.socket] = field(default_factory=set)

    def hang_up(self) -> None:
        self.stop.set()
        for one in self.sockets.copy():
            with suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)


@dataclass(frozen=True)
class Endpoint:
    url: str  # such as http://127.0.0.1:8000/v1
    model: str  # as the server names it
    max_new_tokens: int = 1024
    concurrency: int = 16
    retries: int = 5
    timeout: float = 600.0  # seconds for one reply
    first_pause: float = 1.0  # seconds before the first retry; it doubles with each
    extra_body: Mapping[str, Any] = field(default_factory=dict)
    api_key: str | None = field(default=None, repr=False)
    skip_too_long: bool = False  # a prompt that the server finds too long gets an empty, cut-off reply

    def __post_init__(self) -> None:
        try:
            address = urlsplit(self.url)
            valid = address.scheme in _CONNECTIONS and address.hostname and address.port != 0 and not address.username
        except ValueError:
            valid = False
        if not valid:
            raise UserError("--endpoint must look like http://HOST:PORT/v1. A key goes in PVMINER_API_KEY.")
        if fixed := [name for name, value in _FIXED.items() if self.extra_body.get(name, value) != value]:
            raise UserError(f"--extra-body cannot set `{fixed[0]}`. Leave it out.")

    def identity(self) -> str:
        """What decides the replies. The address is left out: a restarted server often has another."""
        return json.dumps([self.model, self.max_new_tokens, self.extra_body], sort_keys=True)

    def replies(self, messages: Sequence[Message], prompter: Prompter) -> Iterator[tuple[int, Reply]]:
        """Yield each message's index and reply as it arrives. After a failure, replies under way are still yielded."""
        requests, failures = _Requests(), list[UserError]()

        def ask(index: int) -> tuple[int, Reply | UserError | None]:
            try:
                return index, self._ask(messages[index], prompter, requests)
            except UserError as error:
                if not isinstance(error, _Unanswered):
                    requests.stop.set()
                return index, error

        # Unlike an executor's, this pool's threads are not waited for at exit, so Ctrl-C ends the job at once.
        with ThreadPool(self.concurrency) as pool:
            try:
                for index, result in pool.imap_unordered(ask, range(len(messages))):
                    if isinstance(result, _TooLong) and self.skip_too_long:
                        log.warning("%s is too long for the server, and counts as cut off.", messages[index].place)
                        yield index, Reply("", cut_off=True)
                    elif isinstance(result, UserError):
                        if isinstance(result, _Unanswered) and not failures:
                            log.warning("%s Going on with the other messages.", result)
                        failures.append(result)
                    elif result:
                        yield index, result
            finally:
                requests.hang_up()
        if fatal := [error for error in failures if not isinstance(error, _Unanswered)]:
            raise UserError(f"{fatal[0]} {_AGAIN}")
        if failures:
            raise UserError(f"{len(failures):,} message(s) have no reply. {failures[0]} {_AGAIN}")

    def _ask(self, message: Message, prompter: Prompter, requests: _Requests) -> Reply | None:
        request = {"model": self.model, "temperature": 0, "max_tokens": self.max_new_tokens, **self.extra_body}
        failed = f"{self.url} failed on {message.place}:"
        for attempt in range(self.retries + 1):
            if requests.stop.is_set():
                return None
            pause = self.first_pause * 2**attempt * random.uniform(0.5, 1)
            try:
                response, body = self._post(request | {"messages": prompter.chat(message)}, requests)
            except (OSError, http.client.HTTPException) as error:
                failure = UserError(f"{failed} {type(error).__name__}. Check that the server is up.")
            else:
                if isinstance(result := _read_response(response.status, body, failed), Reply):
                    return result
                failure = result
                if isinstance(failure, _TooLong) or response.status not in (200, *_WORTH_RETRYING):
                    break
                if (asked := response.getheader("Retry-After", "")).isdecimal():
                    pause = float(asked)
            if attempt < self.retries:
                requests.stop.wait(min(pause, _LONGEST_PAUSE))
        raise failure

    def _post(self, request: dict[str, Any], requests: _Requests) -> tuple[http.client.HTTPResponse, bytes]:
        address = urlsplit(self.url)
        headers = {"Content-Type": "application/json"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key.strip()}"
        path = address.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        target = f"{path}/chat/completions" + (f"?{address.query}" if address.query else "")
        with closing(_CONNECTIONS[address.scheme](address.netloc, timeout=self.timeout)) as connection:
            connection.connect()
            requests.sockets.add(line := connection.sock)
            try:
                connection.request("POST", target, json.dumps(request), headers)
                response = connection.getresponse()
                return response, response.read()
            finally:
                requests.sockets.remove(line)


def _read_response(status: int, body: bytes, failed: str) -> Reply | UserError:
    if status == 413 or (status in (400, 422, 500) and _TOO_LONG.search(body)):
        remedy = "Shorten it, lower --max-new-tokens, or give --skip-too-long."
        return _TooLong(f"{failed} status {status}, as the prompt is too long for the server. {remedy}")
    if status != 200:
        return UserError(f"{failed} status {status}. {_REMEDIES.get(status, 'See the server log.')}")
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        choice = json.loads(body)["choices"][0]
        output, reason = choice["message"].get("content"), choice.get("finish_reason")
        if output is None and reason not in ("length", "content_filter"):
            remedy = "If the server takes the answer for reasoning or a tool call, turn that parser off."
            return _Unanswered(f"{failed} the reply's `content` is null. {remedy}")
        if isinstance(output, str | None) and reason not in ("abort", "error"):
            return Reply(output or "", reason not in ("stop", None))
    return UserError(f"{failed} the answer is not a finished chat completion. See the server log.")
