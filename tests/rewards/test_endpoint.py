import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from rlhf.sampler.paged import PagedSampler
from tests.support import tiny
from tests.support.ranks import error_of, train

TOKEN = "s3cret-value"


@pytest.fixture
def server(monkeypatch):
    """It follows `server.script`, and then scores responses by their length."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append((self.headers["Authorization"], body))
            server.paths.append(self.path)
            action = server.script.pop(0) if server.script else 200
            if action == "hang":
                return time.sleep(0.5)
            if action in ("drip headers", "drip", "flood"):
                with suppress(OSError):  # until the client hangs up
                    self.wfile.write(b"HTTP/1.0 200 OK\r\n")
                    self.wfile.write(b"X-Slow: " if action == "drip headers" else b"\r\n")
                    for _ in range(2000):
                        self.wfile.write(b"a" * (2**20 if action == "flood" else 1))
                        time.sleep(0 if action == "flood" else 0.02)
                return None
            answer = {"rewards": [len(text) for text in body["responses"]]}
            self.send_response(200 if action == "echo" else action)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            return self.wfile.write(
                json.dumps(answer if action == 200 else self.headers["Authorization"]).encode()
            )

        def log_message(self, *_):
            pass

    monkeypatch.setenv("JUDGE_TOKEN", TOKEN)
    monkeypatch.setattr("rlhf.rewards.server._FIRST_PAUSE", 0.01)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.script, server.paths = [], [], []
        server.settings = [
            f"reward.url=http://127.0.0.1:{server.server_port}/score",
            "reward.token_env=JUDGE_TOKEN",
        ]
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_batches_and_retries(score, server):
    server.script = [503, "hang", 429]
    scored = score(None, *server.settings, "reward.batch_size=1", "reward.timeout=0.3")
    assert scored.totals.tolist() == [10, 4] and len(server.requests) == 5
    authorization, body = server.requests[-1]
    assert authorization == f"Bearer {TOKEN}" and body.keys() == {"prompts", "responses", "query"}
    assert (body["prompts"], body["responses"]) == (["w2"], [" bad"])


def test_the_query_is_what_an_openrlhf_function_gets(score, server):
    seen = []
    score(lambda queries: seen.extend(queries) or [0, 0])
    score(None, *server.settings)
    assert server.requests[0][1]["query"] == seen and "w1" in seen[0]


def test_a_strict_server_gets_no_query(score, server):
    server.script = [422]
    assert score(None, *server.settings, "reward.batch_size=1").tolist() == [10, 4]
    assert ["query" in body for _, body in server.requests] == [True, False, False]


def test_only_the_response_that_is_too_long_has_no_score_even_in_a_sum(score, server):
    server.script = [413, 413]
    assert score(lambda responses: [1, 1], *server.settings).tolist() == [None, 5]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ([500] * 3, "failed 3 times, last with: HTTP 500"),
        ([401], """HTTP 401, '"Bearer ***"'"""),
        (["flood"], "sent more than 64 MiB, starting 'aaa"),
        ([302], "HTTP 302"),
        (["echo"], "Bearer ***"),
    ],
)
def test_failures_are_bounded_and_tell_no_secret(score, server, script, message):
    server.script = list(script)
    error = error_of(score, None, *server.settings, "reward.retries=2")
    assert message in error and TOKEN not in error and len(server.requests) == len(script)


@pytest.mark.parametrize("action", ["drip headers", "drip"])
def test_the_timeout_covers_a_whole_request(score, server, action):
    server.script = [action]
    error = error_of(score, None, *server.settings, "reward.retries=0", "reward.timeout=0.3")
    assert "no whole answer in 0.3 s (reward.timeout)" in error


def test_the_token_reaches_no_file_and_no_output(world, server, tmp_path, capfd, monkeypatch):
    settings = world.settings("ppo", tmp_path, *server.settings, "checkpoint.every=1")
    assert train("ppo", settings).metrics["reward/endpoint"] > 0
    assert not any(
        TOKEN.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()
    )
    assert TOKEN not in "".join(capfd.readouterr())
    monkeypatch.delenv("JUDGE_TOKEN")
    assert "holds no token" in error_of(train, "ppo", [*settings, f"output_dir={tmp_path}/b"])


def test_a_response_is_sent_while_others_are_still_sampled(server, world, tmp_path, monkeypatch):
    step, seen = PagedSampler.step, []

    def waiting_step(sampler):
        if ended and not seen:
            wait_until(lambda: server.requests)
            seen.append(sum(len(body["responses"]) for _, body in server.requests))
        ended.extend(completions := step(sampler))
        return completions

    ended = []
    monkeypatch.setattr(PagedSampler, "step", waiting_step)
    more = ["rollout.batch_size=2", "train.steps=1", *server.settings]
    train("grpo", world.settings("grpo", tmp_path, *more))
    assert 0 < seen[0] <= 2 and len(ended) == 12
    samples = tiny.read_rows(tmp_path / "samples.jsonl")
    assert [x["reward"] for x in samples] == [len(x["response"]) for x in samples]


def wait_until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.01)
