"""Prediction through an OpenAI-compatible server, such as vLLM.

`http.client` follows no redirect and uses no proxy, so messages go to the named host only. A server's error can quote
the request, so only its status is shown.
"""

import http.client
import json
import logging
import math
import random
import socket
import threading
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import takewhile
from multiprocessing.pool import ThreadPool
from queue import SimpleQueue
from typing import Any
from urllib.parse import urlsplit

from pvminer_fast.annotations.formats.rows import warn_once
from pvminer_fast.annotations.messages import Message
from pvminer_fast.annotations.predictions import Reply
from pvminer_fast.annotations.prompts import Prompter
from pvminer_fast.annotations.triples import serialise
from pvminer_fast.config.pipeline import AGREEMENT, VoteRule
from pvminer_fast.errors import UserError
from pvminer_fast.files.digests import digest
from pvminer_fast.inference.completions import TooLong, Unanswered, read_response
from pvminer_fast.inference.grammar import Choices
from pvminer_fast.inference.served_grammar import grammar_fields, kept_to
from pvminer_fast.inference.votes import vote

log = logging.getLogger(__name__)
_CONNECTIONS = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}
_WORTH_RETRYING = {408, 409, 429, 500, 502, 503, 504}
_LONGEST_PAUSE = 60.0
_FIXED = {"messages": None, "stream": False, "n": 1}  # one whole reply to our prompt is all that is read
_LOGPROBS = {"logprobs": True, "top_logprobs": 1}  # llama.cpp's server gives none for 0, and 20 by default
_UNFILTERED = {"top_k": 0, "min_p": 0}  # a server's defaults may leave unlikely tokens out of the samples
_NO_GRAMMAR = "Use llama.cpp's server, or vLLM with its `guidance` backend, or leave out --constrained."
_AGAIN = "The same command, without --overwrite, continues from here."
_Result = tuple[int, Message, Reply | Exception | None]  # None where the job stopped before it was asked


@dataclass
class _Requests:
    """What the requests of one job share."""

    stop: threading.Event = field(default_factory=threading.Event)
    sockets: set[socket.socket] = field(default_factory=set)
    refused: set[str] = field(default_factory=set)  # fields that we can do without, and that the server does not take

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
    constrained: bool = False
    samples: int | None = None  # None is one greedy answer
    temperature: float = 0.8
    seed: int = 0
    rule: VoteRule = AGREEMENT

    def __post_init__(self) -> None:
        try:
            address = urlsplit(self.url)
            valid = address.scheme in _CONNECTIONS and address.hostname and address.port != 0 and not address.username
        except ValueError:
            valid = False
        if not valid:
            raise UserError("--endpoint must look like http://HOST:PORT/v1. A key goes in PVMINER_API_KEY.")
        if self.retries < 0 or not 0 < self.timeout < math.inf:
            raise UserError("--retries must be 0 or more, and --timeout a number of seconds above 0.")
        if fixed := [name for name, value in _FIXED.items() if self.extra_body.get(name, value) != value]:
            raise UserError(f"--extra-body cannot set `{fixed[0]}`. Leave it out.")
        ours = {"--samples": ["temperature", "seed"]} if self.samples else {}
        ours |= {"--constrained": ["grammar", "structured_outputs", "response_format"]} if self.constrained else {}
        for option, names in ours.items():
            if both := [name for name in names if name in self.extra_body]:
                raise UserError(f"--extra-body cannot set `{both[0]}` together with {option}. Leave out one.")

    def identity(self) -> str:
        """What decides the replies. The address is left out: a restarted server often has another."""
        sampling = [self.samples, float(self.temperature), self.seed] if self.samples else []
        return json.dumps([self.model, self.max_new_tokens, self.extra_body, *sampling], sort_keys=True)

    def replies(self, messages: Iterable[Message], prompter: Prompter) -> Iterator[tuple[int, Reply]]:
        """Yield each message's index and reply as it arrives. After a failure, replies under way are still yielded."""
        fatal: list[UserError] = []
        unanswered, first = 0, None
        with closing(self._results(messages, prompter)) as results:
            for index, message, result in results:
                if isinstance(result, TooLong) and self.skip_too_long:
                    log.warning("%s is too long for the server, and counts as cut off.", message.place)
                    empty = Reply(serialise(()) if self.constrained else "", cut_off=True)
                    yield index, vote([empty] * self.samples, prompter.codebook, self.rule) if self.samples else empty
                elif isinstance(result, Unanswered):
                    if not first:
                        log.warning("%s Going on with the other messages.", result)
                    unanswered, first = unanswered + 1, first or result
                elif isinstance(result, UserError):
                    fatal.append(result)
                elif isinstance(result, Exception):
                    raise result
                elif result:
                    yield index, result
        if fatal:
            raise UserError(f"{fatal[0]} {_AGAIN}")
        if unanswered:
            raise UserError(f"{unanswered:,} message(s) have no reply. {first} {_AGAIN}")

    def _results(self, messages: Iterable[Message], prompter: Prompter) -> Generator[_Result, None, None]:
        """Messages are drawn by the caller's thread, and only enough of them to keep the requests going."""
        requests, results, drawn = _Requests(), SimpleQueue[_Result](), 0

        def ask(index: int, message: Message) -> None:
            try:
                results.put((index, message, self._answer(message, prompter, requests)))
            except Exception as error:
                if not isinstance(error, Unanswered):
                    requests.stop.set()
                results.put((index, message, error))

        # Unlike an executor's, this pool's threads are not waited for at exit, so Ctrl-C ends the job at once.
        with ThreadPool(self.concurrency) as pool:
            try:
                for numbered in takewhile(lambda _: not requests.stop.is_set(), enumerate(messages)):
                    pool.apply_async(ask, numbered)
                    drawn += 1
                    if drawn == 2 * self.concurrency:
                        yield results.get()
                        drawn -= 1
                yield from (results.get() for _ in range(drawn))
            finally:
                requests.hang_up()

    def _answer(self, message: Message, prompter: Prompter, requests: _Requests) -> Reply | None:
        """Each sample is a request with a seed of its own, as not every server gives several replies to one."""
        chat, failed = prompter.chat(message), f"{self.url} failed on {message.place}:"
        request = {"model": self.model, "temperature": 0, "max_tokens": self.max_new_tokens, "messages": chat}
        choices = Choices.of(message, prompter.codebook) if self.constrained else None
        request |= grammar_fields(choices) if choices else {}
        replies = []
        for sample in range(self.samples or 1):
            if self.samples:
                seed = int(digest(self.seed, chat, sample), 16) % 2**31
                request |= {"temperature": self.temperature, "top_p": 1, "seed": seed}
            if not (reply := self._ask(request, failed, requests)):
                return None
            if choices and not (reply := kept_to(choices, reply)):
                raise UserError(f"{failed} the reply breaks the grammar, so the server ignores it. {_NO_GRAMMAR}")
            replies.append(reply)
        return vote(replies, prompter.codebook, self.rule) if self.samples else replies[0]

    def _ask(self, request: dict[str, Any], failed: str, requests: _Requests) -> Reply | None:
        wishes = (_LOGPROBS if self.extra_body.get("logprobs", True) else {}) if not self.samples else _UNFILTERED
        wishes = {name: value for name, value in wishes.items() if name not in requests.refused}
        for attempt in range(self.retries + 1):
            if requests.stop.is_set():
                return None
            pause = self.first_pause * 2**attempt * random.uniform(0.5, 1)
            try:
                response, body = self._post({**wishes, **request, **self.extra_body}, requests)
            except (OSError, http.client.HTTPException) as error:
                failure = UserError(f"{failed} {type(error).__name__}. Check that the server is up.")
            else:
                if isinstance(result := read_response(response.status, body, failed), Reply):
                    return result
                failure = result
                if response.status in (400, 422, 501) and not isinstance(failure, TooLong):
                    if any(name.encode() in body for name in wishes):
                        warn_once(f"{self.url} does not take {' or '.join(wishes)}, so requests go without them.")
                        requests.refused.update(wishes)
                        return self._ask(request, failed, requests)
                    if self.constrained:
                        failure = UserError(f"{failure} It may not take the grammar. {_NO_GRAMMAR}")
                if isinstance(failure, TooLong) or response.status not in (200, *_WORTH_RETRYING):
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
