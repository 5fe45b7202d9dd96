"""Pushing an export, against a stand-in for the hub on loopback."""

import base64
import http.server
import json
import re
import shlex
import socket
import threading

import huggingface_hub
import pytest

from rlhf.checkpoint import push
from rlhf.cli import main
from rlhf.models.loading.source import Source
from tests.support.launching import BIN, finish, start
from tests.support.ranks import error_of, free_port, train

TOKEN, READ_TOKEN = "hf_writes", "hf_reads"


class Handler(http.server.BaseHTTPRequestHandler):
    """The user is "me". `server.repositories` has each one's files, and whether it is private."""

    def do_GET(self):
        name, action = re.match(r"/api/models/([\w-]+/[\w-]+)/?([^?]*)", self.path).groups()
        found = self.server.repositories.get(name)
        if not found or (action == "auth-check/write" and not self.may_write):
            return self.answer({"error": "no"}, 403 if found else 404)
        if action.startswith("tree"):
            return self.answer(
                [{"type": "file", "path": x, "size": 1, "oid": ""} for x in found["files"]]
            )
        return self.answer({"id": name, "private": found["private"]})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        first, *rest = map(json.loads, body.splitlines())
        if self.path == "/api/validate-yaml":
            return self.answer({})
        if not self.may_write:
            return self.answer({"error": "no"}, 403)
        if self.path == "/api/repos/create":
            return self.create(f"{first['organization'] or 'me'}/{first['name']}", first)
        name, action = re.match(r"/api/models/([\w-]+/[\w-]+)/(\w+)", self.path).groups()
        if action == "preupload":
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            return self.answer({"files": [{"path": x["path"]} | mode for x in first["files"]]})
        if self.server.is_full:
            return self.answer({"error": "storage is full"}, 400)
        files = self.server.repositories[name]["files"]
        for line in rest:
            if line["key"] == "deletedFile":
                del files[line["value"]["path"]]
            else:
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
        return self.answer({"commitUrl": f"{self.server.url}/{name}/commit/a", "commitOid": "a"})

    def create(self, name, asked):
        if not name.startswith("me/"):
            return self.answer({"error": "no"}, 403)
        status = 409 if name in self.server.repositories else 200
        new = {"private": asked.get("visibility") == "private", "files": {}}
        self.server.repositories.setdefault(name, new)
        return self.answer({"url": f"{self.server.url}/{name}"}, status)

    @property
    def may_write(self):
        return self.headers["Authorization"] == f"Bearer {TOKEN}"

    def answer(self, content, status=200):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.repositories, server.is_full = {}, False
        constants = huggingface_hub.constants
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def content_of(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_run_pushes_its_export_privately_and_stores_no_token(hub, world, tmp_path):
    result = train("sft", world.settings("sft", tmp_path, "export.push=model"))
    assert hub.repositories == {
        "me/model": {"private": True, "files": content_of(result.export_dir)}
    }
    assert not any(TOKEN.encode() in x.read_bytes() for x in tmp_path.rglob("*") if x.is_file())


def test_a_failed_push_loses_nothing_and_a_later_one_replaces_old_weights(hub, world, tmp_path):
    hub.is_full, run = True, tmp_path / "run"
    more = ["export.push=me/model", "export.private=false"]
    message = error_of(train, "sft", world.settings("sft", run, *more))
    assert "storage is full" in message and (run / "report.html").exists()

    hub.is_full, repository = False, hub.repositories["me/model"]
    repository["files"] = {"adapter_config.json": b"old", "pytorch_model.bin": b"old"}
    hf, *again = shlex.split(message.partition("To try again: ")[2])
    variables = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1"}
    variables |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    finish(start(BIN / hf, *again, **variables))
    assert repository["files"] == content_of(run / "hf")

    repository["files"] = {"model.safetensors": b"old", "LICENSE": b"mine"}
    export = ["export", str(run), str(tmp_path / "shards"), "--shard-mb", "0.03"]
    assert main([*export, "--push", "me/model", "--public"]) == 0
    assert repository["files"] == content_of(tmp_path / "shards") | {"LICENSE": b"mine"}
    assert "model.safetensors" not in repository["files"] and not repository["private"]


def test_a_hub_that_never_answers_is_given_up(hub, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(push, "_SECONDS_TO_ANSWER", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", url)
        assert f"{url} does not answer" in error_of(push.open_repository, "me/model", True)
        assert "does not answer. To try again" in error_of(push.push, tmp_path, "me/model")
    assert "Retrying" not in caplog.text


def test_what_would_stop_the_push_shows_before_training(hub, world, tmp_path, monkeypatch, capsys):
    def refusal(*more):
        return error_of(train, "sft", world.settings("sft", tmp_path / "run", *more))

    monkeypatch.delattr(Source, "load")
    hub.repositories |= {"me/open": {"private": False}, "me/closed": {"private": True}}
    assert "no effect without export.push" in refusal("export.private=false")
    assert "is called NAME or OWNER/NAME" in refusal("export.push=me/my model")
    assert "Check the owner's name" in refusal("export.push=others/model")
    assert "it is public, and the export is to be private" in refusal("export.push=me/open")
    sweep = world.settings("sft", tmp_path / "run", "export.push=me/model", "seed=0,1")
    assert main(["train", "sft", "--multirun", *sweep]) == 1
    assert "replace each other" in capsys.readouterr().err
    monkeypatch.setenv("HF_TOKEN", READ_TOKEN)
    assert "your token may write" in refusal("export.push=me/closed")
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", f"http://127.0.0.1:{free_port()}")
    assert "refused" in refusal("export.push=me/model")
    monkeypatch.delenv("HF_TOKEN")
    assert "set HF_TOKEN" in refusal("export.push=me/model")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE forbids" in refusal("export.push=me/model")
    assert not (tmp_path / "run").exists()
