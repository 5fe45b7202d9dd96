"""The HTTP server of one rank. It checks keys and requests, and hands those to their episodes."""

import asyncio
import json
import os
import resource
import socket
from concurrent.futures import wait
from contextlib import suppress
from typing import Any, Protocol
from urllib.request import getproxies_environment

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from rlhf.agents.keys import body_without_keys, invalid_key, new_key
from rlhf.agents.replies import Incoming, Reply
from rlhf.agents.request import MODEL, ChatRequest, Refusal, parse_request, require_model
from rlhf.user_code.event_loop import EventLoop

MOST_BYTES = 16 * 2**20  # of a request

_HOST = "127.0.0.1"
_OPEN_FILES = (65_536, 10_240)  # each call takes two; macOS refuses more than the second
_BACKLOG = 4096
_CLOSE_SECONDS = 2
_MODEL_CARD = {"id": MODEL, "object": "model", "created": 0, "owned_by": "rlhf"}


class Caller(Protocol):
    """The episode that a key belongs to. The server's thread calls these."""

    def submit(self, request: ChatRequest) -> Incoming: ...

    def abandon(self, incoming: Incoming) -> None: ...

    def count_refusal(self, refusal: Refusal) -> None: ...


class Endpoint:
    """It listens from the start, on a free port."""

    def __init__(self) -> None:
        _allow_many_sockets()
        _bypass_proxies()
        self._callers: dict[str, Caller] = {}
        self._socket = socket.create_server((_HOST, 0), backlog=_BACKLOG)
        self.base_url = f"http://{_HOST}:{self._socket.getsockname()[1]}/v1"
        routes = [
            Route("/v1/chat/completions", self._complete, methods=["POST"]),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
        ]
        handlers: Any = dict.fromkeys((Refusal, HTTPException, ClientDisconnect), _error_response)
        app = Starlette(routes=routes, exception_handlers=handlers)
        config = uvicorn.Config(
            app,
            backlog=_BACKLOG,
            # An idle connection would outlive its episode, or be closed just as it is reused.
            headers=[("connection", "close")],
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
        )
        self._server, self._loop = uvicorn.Server(config), EventLoop()
        self._serving = self._loop.submit(self._server.serve([self._socket]))

    def admit(self, caller: Caller) -> str:
        """A new key, which works until it is revoked."""
        key = new_key()
        self._callers[key] = caller
        return key

    def revoke(self, key: str) -> None:
        self._callers.pop(key, None)

    def close(self) -> None:
        self._server.should_exit = True
        wait([self._serving], _CLOSE_SECONDS)
        self._loop.close()
        self._socket.close()

    async def _complete(self, http: Request) -> Response:
        body = await _read(http)
        caller = self._caller(http)
        try:
            if body is None:
                message = f"A request may have at most {MOST_BYTES // 2**20} MiB."
                raise Refusal(message, 413, "request_too_large")
            request = parse_request(body_without_keys(body))
            reply = await _reply_to(request, http, caller)
        except Refusal as refusal:
            caller.count_refusal(refusal)
            raise
        if not request.stream:
            return _json(reply.whole(request))
        events = [*map(json.dumps, reply.chunks(request)), "[DONE]"]
        return Response("".join(f"data: {x}\n\n" for x in events), media_type="text/event-stream")

    async def _models(self, http: Request) -> Response:
        self._caller(http)
        if "name" not in http.path_params:
            return _json({"object": "list", "data": [_MODEL_CARD]})
        require_model(http.path_params["name"])
        return _json(_MODEL_CARD)

    def _caller(self, http: Request) -> Caller:
        scheme, _, key = http.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and (caller := self._callers.get(key.strip())):
            return caller
        raise invalid_key()


async def _reply_to(request: ChatRequest, http: Request, caller: Caller) -> Reply:
    incoming = caller.submit(request)
    # After the body, only a disconnect can come.
    leaving: asyncio.Future[Any] = asyncio.ensure_future(http.receive())
    ready = asyncio.wrap_future(incoming.reply)
    await asyncio.wait([ready, leaving], return_when=asyncio.FIRST_COMPLETED)
    if not leaving.cancel():
        caller.abandon(incoming)
        raise ClientDisconnect
    if isinstance(reply := ready.result(), Refusal):
        raise reply
    incoming.received.set()
    return reply


async def _read(http: Request) -> bytes | None:
    """None if it is too large. It is read to its end even so, or the client would see no reply."""
    body = bytearray()
    async for chunk in http.stream():
        if len(body) <= MOST_BYTES:
            body += chunk
    return bytes(body) if len(body) <= MOST_BYTES else None


def _json(body: dict[str, Any], status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")


async def _error_response(_: Request, error: Exception) -> Response:
    if not isinstance(error, Refusal):
        message = "Only POST /v1/chat/completions and GET /v1/models are served."
        error = Refusal(message, getattr(error, "status_code", 400), "unknown_url")
    return _json(error.body(), error.status)


def _allow_many_sockets() -> None:
    """The usual soft limit of 1,024 open files is reached by 500 agents."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (x if hard < 0 else min(x, hard) for x in _OPEN_FILES):
        with suppress(ValueError, OSError):
            if 0 <= soft < wanted:
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return


def _bypass_proxies() -> None:
    """Clients send even a request to loopback through a proxy, which would then see the key."""
    proxies = getproxies_environment()
    exempt = proxies.pop("no", "")
    if proxies and exempt != "*" and _HOST not in map(str.strip, exempt.split(",")):
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"{exempt},{_HOST}".lstrip(",")
