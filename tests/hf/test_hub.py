"""The hub's real client, against a mirror on this machine whose API names a commit that it cannot list."""

import functools
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub as hub
import pytest

from nibtile import hf
from nibtile.checkpoint.hub import locate

NAME, HELD, NAMED = "some/model", "a" * 40, "b" * 40
MODEL = {each.name: each.read_bytes() for each in (Path(__file__).parent / "checkpoints" / "modelopt").iterdir()}
NEEDED = MODEL.keys() - {"expected.safetensors"}
SHARD = "model-00002-of-00002.safetensors"


class Mirror(BaseHTTPRequestHandler):
    def answer(self):
        path, files = unquote(urlsplit(self.path).path), self.server.files
        self.server.asked.append(path)
        if any(each in path for each in self.server.refused):
            return 400, {}, b""
        if path.startswith(f"/{NAME}/resolve/"):
            revision, file = path.removeprefix(f"/{NAME}/resolve/").split("/", 1)
            commit = {"X-Repo-Commit": NAMED if revision == NAMED else HELD}
            if file not in files:
                return 404, commit | {"X-Error-Code": "EntryNotFound"}, b""
            return 200, commit | {"ETag": hashlib.sha256(files[file]).hexdigest()}, files[file]
        facts = {"id": NAME, "sha": NAMED, "siblings": [{"rfilename": file} for file in [*files, *self.server.newer]]}
        return (404, {}, b"") if NAMED in path else (200, {}, json.dumps(facts).encode())

    def do_GET(self):
        status, headers, body = self.answer()
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.files, server.newer, server.refused, server.asked = dict(MODEL), [], [], []
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(hub, "hf_hub_download", functools.partial(hub.hf_hub_download, endpoint=url))
        monkeypatch.setattr(hub, "model_info", hub.HfApi(url).model_info)
        monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def contents(folder):
    return {each.name: each.read_bytes() for each in folder.iterdir()}


@pytest.mark.parametrize("subfolder", ["", "small", "small/fp4/"])
def test_just_the_needed_files_are_fetched(mirror, subfolder):
    mirror.files = {str(Path(subfolder, name)): data for name, data in MODEL.items()} | {"onnx/tokenizer.json": b"{}"}
    assert contents(locate(NAME, subfolder, revision="v2")) == {name: MODEL[name] for name in NEEDED}
    assert not any("onnx" in path for path in mirror.asked)
    assert len(hf.from_pretrained(NAME, revision="v2", subfolder=subfolder).fp4_report.changed) == 7


@pytest.mark.parametrize("commit", [HELD, NAMED])
@pytest.mark.parametrize("cached", ["config.json", "model.safetensors.index.json"])
def test_a_part_that_another_program_cached_is_completed(mirror, commit, cached):
    hub.hf_hub_download(NAME, cached, revision=commit)
    assert contents(locate(NAME)).keys() == NEEDED


def test_files_that_only_the_named_commit_has_are_passed_over(mirror):
    mirror.newer += ["LICENSE", "chat_template.jinja"]
    assert contents(locate(NAME)).keys() == NEEDED


def test_a_cached_model_needs_no_hub(mirror, monkeypatch):
    folder = locate(NAME)
    mirror.asked.clear()
    assert locate(NAME, local_files_only=True) == folder
    assert mirror.asked == []
    mirror.refused.append("/")
    assert locate(NAME) == folder
    assert len(mirror.asked) == 1
    with pytest.raises(hf.CheckpointError, match="could not be fetched from the hub"):
        locate(NAME, force_download=True)
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    assert locate(NAME) == folder


@pytest.mark.parametrize("file", ["config.json", SHARD])
def test_a_missing_file_is_named(mirror, file):
    del mirror.files[file]
    with pytest.raises(hf.CheckpointError, match=f"{NAME}/{file}: the file is missing"):
        locate(NAME)


@pytest.mark.parametrize("refused", ["config.json", "/api/", "hf_quant_config.json", SHARD])
def test_a_failed_fetch_raises_and_the_next_completes_it(mirror, refused):
    mirror.refused.append(refused)
    with pytest.raises(hf.CheckpointError, match="could not be fetched from the hub"):
        locate(NAME)
    mirror.refused.clear()
    assert contents(locate(NAME)).keys() == NEEDED
