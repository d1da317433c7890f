"""The real hub client, against a server on loopback."""

import hashlib
import json
import shutil
from http.server import BaseHTTPRequestHandler

import pytest
from huggingface_hub import constants

from rota import RotaError
from rota.weights.hub import locate
from tests.support.checkpoints import hf_tokenizer, llama, questions, save, write_lines
from tests.support.launch import run_python, succeed
from tests.support.loopback import serving

COMMIT = "a" * 40
LOCATE = """
import json, sys
from rota import RotaError
from rota.weights.hub import locate
for name in sys.argv[1:]:
    try:
        found = locate(name)
        print(json.dumps([found.revision, sorted(path.name for path in found.folder.iterdir())]))
    except RotaError as error:
        print(json.dumps(str(error)))
"""
FILES = {"config.json": b"{}", "model.safetensors": b"1", "pytorch_model.bin": b"2", "onnx/config.json": b"{}"}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        status, headers, body = 200, {"X-Repo-Commit": COMMIT}, b""
        if "/missing" in self.path:
            status, headers = 404, {"X-Error-Code": "RepoNotFound"}
        elif "/down" in self.path:
            status = 400
        elif "/tree/" in self.path:
            body = json.dumps(
                [{"type": "file", "path": n, "size": len(c), "oid": n} for n, c in FILES.items()]
            ).encode()
        elif "/api/" in self.path:
            body = json.dumps({"id": "x", "sha": COMMIT, "siblings": [{"rfilename": n} for n in FILES]}).encode()
        elif "/gated" in self.path:
            status, headers = 403, {"X-Error-Code": "GatedRepo"}
        else:
            body = FILES[self.path.partition(f"{COMMIT}/")[2]]
            headers["ETag"] = hashlib.sha1(body).hexdigest()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


def test_downloads_and_each_way_in_which_they_fail(tmp_path):
    with serving(Hub) as server:
        env = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path), "HF_TOKEN": ""}
        env |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}
        online = run_python("-c", LOCATE, "org/open", "org/gated", "org/missing", "org/down", env=env)
    found, gated, missing, down = map(json.loads, online.stdout.splitlines())
    assert found == [COMMIT, ["config.json", "model.safetensors"]]
    assert "Accept its licence at https://huggingface.co/org/gated" in gated
    assert "neither a folder nor a model" in missing
    assert "hf download org/down" in down

    cached, unreachable = map(json.loads, run_python("-c", LOCATE, "org/open", "org/new", env=env).stdout.splitlines())
    assert cached == found
    assert "Check the name and the network" in unreachable


def test_a_run_works_offline_from_the_cache_and_resumes_at_the_revision_that_it_began_with(tmp_path, actor_dir):
    repository = tmp_path / "hub" / "models--org--tiny"
    shutil.copytree(actor_dir, repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    data = write_lines(tmp_path / "data.jsonl", questions(2))
    command = ["-m", "rota", "train", "org/tiny", "--task=gsm8k", "--max_new_tokens=2"]
    command += ["--train_file", data, "--log_dir", tmp_path / "run"]
    offline = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    succeed(*command, env=offline)
    save(repository / "snapshots" / ("b" * 40), llama(seed=5), hf_tokenizer())
    (repository / "refs" / "main").write_text("b" * 40)
    succeed(*command, "--epochs=2", env=offline)
    config = json.loads((tmp_path / "run/actor/epoch-2/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("org/tiny", COMMIT)


def test_offline_mode_is_named_as_the_cause(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(RotaError, match="HF_HUB_OFFLINE is set"):
        locate("org/absent")


def test_a_mistyped_folder_gets_a_suggestion(tmp_path):
    (tmp_path / "llama-7b").mkdir()
    with pytest.raises(RotaError, match=f"Did you mean {tmp_path}/llama-7b"):
        locate(f"{tmp_path}/lama-7b")
