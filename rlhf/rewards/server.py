"""Post JSON to a reward's server, with retries, a time limit, and a token that stays secret."""

import asyncio
import json
import logging
import os
from typing import Any

import httpx
import tenacity

from rlhf.errors import RLHFError
from rlhf.redaction import redact, remember_secret

MAX_ANSWER_BYTES = 64 * 2**20
_RETRIED_STATUSES = (408, 425, 429, 500, 502, 503, 504)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0


class _TemporaryFailure(Exception):
    """Another try may succeed. `retry_after` is the seconds that the server asked to wait."""

    def __init__(self, problem: str, retry_after: float = 0) -> None:
        super().__init__(problem)
        self.retry_after = retry_after


class Server:
    """One URL. It keeps no connection, so any thread, event loop or forked process can use it."""

    def __init__(
        self,
        name: str,
        url: str,
        token_env: str | None,
        retries: int,
        timeout: float,
        timeout_setting: str,
    ) -> None:
        """`name` starts each message, so it has no secret. `timeout` is the seconds for one try."""
        self._name, self._url, self._tries = name, url, retries + 1
        self._timeout, self._timeout_setting = timeout, timeout_setting
        self._headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if token_env:
            token = os.environ.get(token_env, "").strip()
            if not (token and token.isascii() and token.isprintable()):
                # The variable's name is left out: it may be the token, put there by mistake.
                raise RLHFError("The environment variable that token_env names holds no token.")
            remember_secret(token)
            self._headers["Authorization"] = f"Bearer {token}"
        self._certificates = httpx.create_ssl_context()  # too slow to load for each request
        logging.getLogger("httpx").addFilter(_redact_record)  # it logs each URL

    async def post(self, request: Any) -> tuple[Any, bytes]:
        """The server's answer as parsed JSON, or None if it is not JSON; and as it was sent."""
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(_TemporaryFailure),
            stop=tenacity.stop_after_attempt(self._tries),
            wait=_pause,
            reraise=True,
        )
        try:
            body: bytes = await retrying(self._try, json.dumps(request))
        except _TemporaryFailure as failure:
            raise self._failure(f"failed {self._tries} times, last with: {failure}") from None
        try:
            return json.loads(body), body
        except (ValueError, RecursionError):
            return None, body

    def unexpected(self, expected: str, body: bytes) -> RLHFError:
        """The error for an answer of the wrong form. `expected` describes the right one."""
        return self._failure(f"should answer {expected}, and said {_excerpt(body)}")

    async def _try(self, request: str) -> bytes:
        """The timeout covers the whole request, so a server that drips bytes can't outlast it."""
        body = bytearray()
        # Following a redirect would hand the token to another host.
        client = httpx.AsyncClient(timeout=None, follow_redirects=False, verify=self._certificates)
        try:
            async with (
                client,
                asyncio.timeout(self._timeout),
                client.stream("POST", self._url, content=request, headers=self._headers) as reply,
            ):
                async for chunk in reply.aiter_bytes():
                    body += chunk
                    if len(body) > MAX_ANSWER_BYTES:
                        limit = f"{MAX_ANSWER_BYTES // 2**20} MiB"
                        raise self._failure(f"sent more than {limit}, starting {_excerpt(body)}")
        except TimeoutError:
            limit = f"{self._timeout:g} s ({self._timeout_setting})"
            raise _TemporaryFailure(f"no whole answer in {limit}") from None
        except (httpx.InvalidURL, httpx.UnsupportedProtocol) as error:
            raise self._failure(f"is no valid URL: {error}") from None
        except httpx.HTTPError as error:
            raise _TemporaryFailure(str(error) or type(error).__name__) from None
        if reply.is_success:
            return bytes(body)
        problem = f"HTTP {reply.status_code}, {_excerpt(body)}"
        if reply.status_code in _RETRIED_STATUSES:
            seconds = reply.headers.get("Retry-After", "")
            raise _TemporaryFailure(problem, float(seconds) if seconds.isdecimal() else 0)
        raise self._failure(f"answered {problem}")

    def _failure(self, problem: str) -> RLHFError:
        return RLHFError(f"{self._name} {problem}.")


def _pause(state: Any) -> float:
    """The seconds until the next try. They double each time, unless the server asks for more."""
    doubling = tenacity.wait_exponential(_FIRST_PAUSE, max=_LONGEST_PAUSE)(state)
    return max(doubling, min(state.outcome.exception().retry_after, _LONGEST_PAUSE))


def _excerpt(body: bytes | bytearray) -> str:
    """The start of the server's own words. It may echo the token."""
    return repr(redact(body[:4096].decode(errors="replace"))[:300])


def _redact_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact(record.getMessage()), ()
    return True
