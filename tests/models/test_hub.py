"""Models on the hub, against a stand-in for it on loopback."""

import hashlib
import http.server
import json
import re
import threading
from contextlib import ExitStack

import huggingface_hub
import pytest
import torch

import rlhf
from rlhf.job import Job
from rlhf.models.loading.source import find_model
from tests.support import tiny
from tests.support.ranks import error_of, free_port, train

OLD, NEW = "a" * 40, "b" * 40


class Handler(http.server.BaseHTTPRequestHandler):
    """The repository team/model has two commits. `server.branches` says where its names point."""

    def do_GET(self):
        pattern = r"/(?:api/models/)?(\w+/\w+)(?:/(resolve|revision|tree)/([^/?]+)/?([^?]*))?"
        repository, action, revision, name = re.match(pattern, self.path).groups()
        commit = self.server.branches.get(revision or "main", revision)
        if repository == "team/gated":
            return self.answer(403, error="GatedRepo")
        if repository != "team/model":
            return self.answer(404, error="RepoNotFound")
        if commit not in self.server.commits:
            return self.answer(404, error="RevisionNotFound")
        folder = self.server.commits[commit]
        if action in (None, "revision"):
            files = [{"rfilename": file.name} for file in folder.iterdir()]
            about = {"id": repository, "sha": commit, "siblings": files}
            return self.answer(200, json.dumps(about).encode())
        if action == "tree" or not (folder / name).is_file():
            return self.answer(404, commit=commit, error="EntryNotFound")
        return self.answer(200, (folder / name).read_bytes(), commit)

    do_HEAD = do_GET

    def answer(self, status, body=b"", commit="", error=""):
        self.send_response(status)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", len(body))
        self.send_header("X-Repo-Commit", commit)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def point_client_at(monkeypatch, port):
    endpoint, constants = f"http://127.0.0.1:{port}", huggingface_hub.constants
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # it keeps a client of its own


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.branches = {"main": NEW, "v1": OLD}
        server.commits = {
            commit: tiny.save_model(tmp_path / commit, tiny.make_model(seed=seed))
            for seed, commit in enumerate([OLD, NEW])
        }
        point_client_at(monkeypatch, server.server_port)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def find(path, revision=None):
    return find_model("model.path", path, False, revision)


def test_a_model_that_cannot_be_fetched_gives_the_real_cause(hub, world, monkeypatch):
    assert "is gated. Ask for access" in error_of(find, "team/gated")
    assert "no such model on the hub" in error_of(find, "team/other")
    assert "no such branch, tag or commit" in error_of(find, "team/model", "v9")
    assert "is a folder" in error_of(find, str(world.model()), "v1")
    assert find("team/model").commit == NEW

    point_client_at(monkeypatch, free_port())
    monkeypatch.setattr("time.sleep", lambda _: None)  # between the client's retries
    assert "could not be downloaded from http://127.0.0.1" in error_of(find, "team/other")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE forbids" in error_of(find, "team/other")
    assert find("team/model").commit == NEW  # from the cache


@pytest.mark.slow
def test_a_revision_is_honoured_and_a_resume_keeps_its_commit(hub, world, tmp_path):
    more = ["model.path=team/model", "model.revision=v1", "lora.rank=1", "checkpoint.every=1"]
    train("sft", world.settings("sft", tmp_path / "first", *more))
    hub.branches["v1"] = NEW
    resume = f"resume={tmp_path / 'first/checkpoints/step-1'}"
    train("sft", world.settings("sft", tmp_path / "second", *more, resume))
    first, second = (tiny.weights_of(tmp_path / run / "hf") for run in ("first", "second"))
    torch.testing.assert_close(second, first, atol=0, rtol=0)
    assert first["model.norm.weight"].equal(tiny.weights_of(hub.commits[OLD])["model.norm.weight"])
    adapter = json.loads((tmp_path / "second/adapter/adapter_config.json").read_text())
    assert (adapter["base_model_name_or_path"], adapter["revision"]) == ("team/model", OLD)


def test_a_teacher_is_not_read_at_the_students_revision(hub, world, tmp_path):
    more = ["model.path=team/model", "model.revision=v1", "teacher.path=team/model"]
    with ExitStack() as cleanup:
        job = Job(rlhf.load_config("distill", world.settings("distill", tmp_path, *more)), cleanup)
        found = [job.find_model(f"{x}.path", "team/model").commit for x in ("model", "teacher")]
    assert found == [OLD, NEW]
