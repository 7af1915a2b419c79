"""GGUF by hub id, from a stand-in hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import pytest
from gguf import GGMLQuantizationType as Type
from huggingface_hub import constants, hf_api

from neuron_mixtral import NeuronMixtralError
from neuron_mixtral.checkpoint.opening import open_checkpoint
from tests import models
from tests.gguf_files import write_gguf
from tests.test_checkpoints import assert_loads_right

COMMIT = "c" * 40


@pytest.fixture
def hub(mixtral, tmp_path, monkeypatch):
    """Serves owner/name. Gives the names of the files that were downloaded."""
    folder, fetched = tmp_path / "repository", []
    (folder / "F32").mkdir(parents=True)
    write_gguf(mixtral.path, folder / "F32" / "m-F32.gguf", split=9)
    for name in "m.F16", "m.BF16", "a-Q4_0", "b-Q4_0":
        write_gguf(mixtral.path, folder / f"{name}.gguf", Type.F16)
    files = {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*.gguf")}

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlparse(self.path).path)
            if "/resolve/" in path:
                body = files[name := path.split("/", 5)[5]]
                fetched.extend([name] * (self.command == "GET"))
            elif "/tree/" in path:
                entries = ({"path": name, "size": len(data)} for name, data in files.items())
                body = json.dumps(
                    [{"type": "file", "oid": "0", **each} for each in entries]
                ).encode()
            else:
                siblings = [{"rfilename": name} for name in files]
                body = json.dumps(
                    {"id": "owner/name", "sha": COMMIT, "siblings": siblings}
                ).encode()
            self.send_response(200)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        yield fetched
        server.shutdown()


def test_a_tag_fetches_its_file_alone_and_then_works_offline(hub, monkeypatch):
    location = open_checkpoint("owner/name:f16").location
    assert (location.name, location.revision, hub) == ("owner/name:f16", COMMIT, ["m.F16.gguf"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_checkpoint("owner/name:f16").location.file == location.file


def test_a_split_model_in_a_folder_is_fetched_whole(hub, mixtral):
    assert_loads_right(models.Saved("owner/name:F32", mixtral.reference))
    assert sorted(hub) == [f"F32/m-F32-0000{n}-of-00003.gguf" for n in (1, 2, 3)]


def test_a_tag_that_names_no_one_file_lists_the_choices(hub):
    with pytest.raises(NeuronMixtralError, match=r"no GGUF models that match 'Q8_0'.* m.BF16.gguf"):
        open_checkpoint("owner/name:Q8_0")
    with pytest.raises(NeuronMixtralError, match=r"has 2 GGUF .*: a-Q4_0.gguf, b-Q4_0.gguf$"):
        open_checkpoint("owner/name:Q4_0")
    with pytest.raises(NeuronMixtralError, match="add its tag"):
        open_checkpoint("owner/name")
    open_checkpoint("owner/name:b-Q4_0.gguf")
    assert hub == ["b-Q4_0.gguf"]
