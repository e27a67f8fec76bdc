"""Prediction through an OpenAI-compatible server, such as vLLM.

`http.client` follows no redirect and uses no proxy, so messages go to the named host only. A server's error can quote
the request, so only its status is shown.
"""

import http.client
import json
import random
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from pvminer_fast.annotations.messages import Message
from pvminer_fast.annotations.predictions import Reply
from pvminer_fast.annotations.prompts import Prompter
from pvminer_fast.errors import UserError

_CONNECTIONS = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}
_WORTH_RETRYING = {408, 409, 429, 500, 502, 503, 504}
_LONGEST_PAUSE = 60.0
_REMEDIES = {
    401: "Set PVMINER_API_KEY.",
    403: "Set PVMINER_API_KEY.",
    404: "Check that the address ends in /v1 and that --model is the name that it serves.",
}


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

    def __post_init__(self) -> None:
        try:
            address = urlsplit(self.url)
            valid = address.scheme in _CONNECTIONS and address.hostname and address.port != 0 and not address.username
        except ValueError:
            valid = False
        if not valid:
            raise UserError("--endpoint must look like http://HOST:PORT/v1. A key goes in PVMINER_API_KEY.")

    def identity(self) -> str:
        """What decides the replies. The address is left out: a restarted server often has another."""
        return json.dumps([self.model, self.max_new_tokens, self.extra_body], sort_keys=True)

    def replies(self, messages: Sequence[Message], prompter: Prompter) -> Iterator[tuple[int, Reply]]:
        """Yield each message's index and reply as it arrives. After a failure, replies under way are still yielded."""
        stop = threading.Event()
        failure: UserError | None = None
        pool = ThreadPoolExecutor(self.concurrency)
        try:
            asked = {pool.submit(self._ask, one, prompter, stop): index for index, one in enumerate(messages)}
            for future in as_completed(asked):
                try:
                    if reply := future.result():
                        yield asked[future], reply
                except UserError as error:
                    failure = failure or error
        finally:
            stop.set()
            pool.shutdown(wait=False, cancel_futures=True)
        if failure:
            raise failure

    def _ask(self, message: Message, prompter: Prompter, stop: threading.Event) -> Reply | None:
        request = {"model": self.model, "temperature": 0, "max_tokens": self.max_new_tokens, **self.extra_body}
        for attempt in range(self.retries + 1):
            if stop.is_set():
                return None
            pause = self.first_pause * 2**attempt * random.uniform(0.5, 1)
            try:
                response, body = self._post(request | {"messages": prompter.chat(message)})
            except (OSError, http.client.HTTPException) as error:
                problem = f"{type(error).__name__}. Check that the server is up."
            else:
                if response.status == 200 and (reply := _read_reply(body)):
                    return reply
                problem = f"status {response.status}. {_REMEDIES.get(response.status, 'See the server log.')}"
                if response.status == 200:
                    problem = "the answer is not a finished chat completion. See the server log."
                elif response.status not in _WORTH_RETRYING:
                    break
                if (asked := response.getheader("Retry-After", "")).isdecimal():
                    pause = float(asked)
            if attempt < self.retries:
                stop.wait(min(pause, _LONGEST_PAUSE))
        stop.set()
        raise UserError(f"{self.url} failed on {message.place}: {problem} The same command continues from here.")

    def _post(self, request: dict[str, Any]) -> tuple[http.client.HTTPResponse, bytes]:
        address = urlsplit(self.url)
        headers = {"Content-Type": "application/json"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key.strip()}"
        path = address.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        target = f"{path}/chat/completions" + (f"?{address.query}" if address.query else "")
        with closing(_CONNECTIONS[address.scheme](address.netloc, timeout=self.timeout)) as connection:
            connection.request("POST", target, json.dumps(request), headers)
            response = connection.getresponse()
            return response, response.read()


def _read_reply(body: bytes) -> Reply | None:
    try:
        choice = json.loads(body)["choices"][0]
        output, reason = choice["message"].get("content") or "", choice.get("finish_reason")
    except (ValueError, LookupError, TypeError, AttributeError):
        return None
    finished = isinstance(output, str) and reason not in ("abort", "error")
    return Reply(output, reason not in ("stop", None)) if finished else None
