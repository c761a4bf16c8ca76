import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, scan_cache_dir
from msgspec import msgpack
from msgspec.structs import replace

from baton.errors import SetupError
from baton.hub import snapshot
from baton.hub.fetch import fetch_model
from baton.hub.model_dir import TOOL_USE_TEMPLATE, WEIGHT_INDEX
from cluster.config import Model
from cluster.planning.models import resolve_model
from tests.support.hub import Hub

SHARDS, SHARD_BYTES = ["model-1.safetensors", "model-2.safetensors"], 100_000
ALL_BYTES = len(SHARDS) * SHARD_BYTES
FETCH = """
import sys, huggingface_hub.constants, msgspec
from baton.hub.fetch import fetch_model
from baton.specs import ModelSpec
huggingface_hub.constants.DOWNLOAD_CHUNK_SIZE = 16 << 10
fetch_model(msgspec.msgpack.decode(bytes.fromhex(sys.argv[1]), type=ModelSpec), print)
"""


@pytest.fixture
def origin(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "origin")
    (folder / "model.safetensors").rename(folder / "consolidated.safetensors")
    (folder / WEIGHT_INDEX).write_text(json.dumps({"weight_map": dict(enumerate(SHARDS))}))
    for name in SHARDS:
        (folder / name).write_bytes(os.urandom(SHARD_BYTES))
    return folder


@pytest.fixture
def hub(origin, tmp_path, monkeypatch):
    with Hub(origin, token="secret") as hub:
        hub.use(monkeypatch, tmp_path / "cache")
        monkeypatch.setattr(snapshot, "_RETRY_SECONDS", (0, 0, 0))
        yield hub


@pytest.fixture
def model(hub):
    return resolve_model(Model(source=hub.repo), with_weights=False)


def fetch(model):
    reports = []
    fetch_model(model, lambda *report: reports.append(report))
    return reports


def weights(folder):
    return [Path(folder, name).read_bytes() for name in SHARDS]


def fetch_in_child(hub, model):
    env = os.environ | {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0"}
    return subprocess.Popen([sys.executable, "-c", FETCH, msgpack.encode(model).hex()], env=env)


def partial_sizes(model):
    return [path.stat().st_size for path in Path(model.folder, "../../blobs").glob("*.incomplete")]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_weights_are_fetched_once_into_a_cache_that_the_hubs_client_reads(hub, origin, model):
    assert not hub.sent
    assert fetch(model)[-1] == (ALL_BYTES, ALL_BYTES)
    assert weights(model.folder) == weights(origin)
    assert hub.sent.total() == ALL_BYTES
    hub.requests.clear()
    assert resolve_model(Model(source=hub.repo)) == model
    assert hub.requests == []
    (repo,) = scan_cache_dir(constants.HF_HUB_CACHE).repos
    assert repo.refs["main"].commit_hash == model.hub.commit == hub.commit


def test_a_model_that_release_0d9b204_downloaded_is_not_downloaded_again(hub, origin):
    """That release wrote blobs, links and a ref, but no `trees` listing and no subdirectories."""
    (origin / TOOL_USE_TEMPLATE).parent.mkdir()
    (origin / TOOL_USE_TEMPLATE).write_text("tools")
    commit, repo_dir = hub.push(origin), Path(constants.HF_HUB_CACHE, "models--acme--tiny")
    folder = repo_dir / "snapshots" / commit
    for path in (folder, repo_dir / "blobs", repo_dir / "refs"):
        path.mkdir(parents=True)
    for digest, path in hub.blobs.items():
        if path.parent == origin:
            shutil.copy(path, repo_dir / "blobs" / digest)
            (folder / path.name).symlink_to(f"../../blobs/{digest}")
    (repo_dir / "refs/main").write_text(commit)
    assert resolve_model(Model(source=hub.repo)).folder == str(folder)
    assert hub.requests == []


def test_a_new_node_gets_the_same_commit_at_the_same_path(hub, origin, model, monkeypatch):
    first, moved = weights(origin), shutil.copytree(origin, origin.with_name("moved"))
    (moved / SHARDS[0]).write_bytes(b"newer")
    hub.push(moved)
    shutil.rmtree(constants.HF_HUB_CACHE)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(origin.with_name("elsewhere")))
    fetch(model)
    assert weights(model.folder) == first
    assert weights(resolve_model(Model(source=hub.repo)).folder)[0] == b"newer"


def test_a_revision_is_honoured(hub, origin):
    (origin / "chat_template.jinja").write_text("new")
    commit = hub.push(origin, "refs/pr/1")
    for revision in ("refs/pr/1", commit):
        found = resolve_model(Model(source=hub.repo, revision=revision), with_weights=False)
        assert found.hub.commit == commit != hub.commit
    with pytest.raises(SetupError, match="it has no revision v9"):
        resolve_model(Model(source=hub.repo, revision="v9"))


def test_random_weights_need_only_the_small_files(hub, model):
    shutil.rmtree(constants.HF_HUB_CACHE)
    fetch(replace(model, random_weights=True))
    assert Path(model.folder, "tokenizer.json").is_file()
    assert not hub.sent


def test_the_token_is_needed_and_goes_to_the_hub_alone(hub, origin, model, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "stale")
    with pytest.raises(SetupError, match="HF_TOKEN"):
        fetch(model)
    monkeypatch.setenv("HF_TOKEN", hub.token)
    with Hub(origin) as store:
        hub.store = store.url
        fetch(model)
    assert [headers["Authorization"] for _, headers in store.requests] == [None, None]


@pytest.mark.parametrize(
    ("faults", "is_resumed"),
    [(["cut"] * 8, True), ([503, 429], True), (["cut", "cut", "whole"], False), (["short"], True)],
)
def test_a_bad_connection_costs_no_correctness(hub, origin, model, faults, is_resumed):
    hub.faults = list(faults)
    fetch(model)
    assert weights(model.folder) == weights(origin)
    assert hub.sent.total() == ALL_BYTES or not is_resumed
    assert not hub.faults


def test_retries_start_afresh_when_a_file_arrives(hub, origin, model, monkeypatch):
    monkeypatch.setattr(snapshot, "_RETRY_SECONDS", (0,))
    # Both shards fail, then one arrives while the other fails again.
    hub.faults = ["short", "short", "short"]
    fetch(model)
    assert weights(model.folder) == weights(origin)


@pytest.mark.timeout(60)
@pytest.mark.parametrize("silences", [[600], [0, 600]], ids=["ours", "the library's"])
def test_a_listing_that_goes_silent_is_asked_for_again(hub, monkeypatch, silences):
    monkeypatch.setattr(snapshot, "_TIMEOUT_SECONDS", 1)
    hub.silences = list(silences)
    assert Path(resolve_model(Model(source=hub.repo), with_weights=False).folder).is_dir()
    assert not hub.silences


def test_a_lasting_fault_is_an_error_and_leaves_no_weights(hub, model):
    hub.faults = [503] * 100
    with pytest.raises(SetupError, match=r"Cannot get the model acme/tiny.*503"):
        fetch(model)
    assert not list(Path(model.folder).glob("*.safetensors"))


def test_one_waiter_takes_over_a_killed_download_and_removes_its_partial_files(hub, origin, model):
    hub.flowing.clear()
    seen = [[], [], []]
    with ThreadPoolExecutor() as threads, fetch_in_child(hub, model) as first:
        try:
            wait_until(lambda: sum(partial_sizes(model)) == 32 << 10)
            others = [
                threads.submit(fetch_model, model, lambda done, _, own=own: own.append(done))
                for own in seen
            ]
            wait_until(lambda: all(seen))
        finally:
            first.kill()
            hub.flowing.set()
    assert [other.result() for other in others] == [None] * 3
    assert [own[0] for own in seen] == [32 << 10] * 3
    assert weights(model.folder) == weights(origin)
    assert sum(path.startswith("/blobs") for path, _ in hub.requests) == 2 * len(SHARDS)
    assert partial_sizes(model) == []


def test_ctrl_c_does_not_wait_for_the_files_in_flight(hub, model):
    hub.pause = 1
    with fetch_in_child(hub, model) as child:
        wait_until(lambda: sum(partial_sizes(model)))
        child.send_signal(signal.SIGINT)
    assert not list(Path(model.folder).glob("*.safetensors"))
    assert partial_sizes(model) == []


def test_a_gated_model_is_explained(hub):
    hub.is_gated = True
    with pytest.raises(SetupError, match="it is gated"):
        resolve_model(Model(source=hub.repo))


def test_offline_only_a_complete_cache_is_accepted(hub, model, monkeypatch):
    fetch(model)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert resolve_model(Model(source=hub.repo)) == model
    Path(model.folder, SHARDS[1]).unlink()
    with pytest.raises(SetupError, match="not all in the cache, and HF_HUB_OFFLINE is set"):
        resolve_model(Model(source=hub.repo))


def test_the_tool_use_template_is_fetched_from_its_subdirectory(hub, origin):
    (origin / TOOL_USE_TEMPLATE).parent.mkdir()
    (origin / TOOL_USE_TEMPLATE).write_text("tools")
    hub.push(origin)
    found = resolve_model(Model(source=hub.repo), with_weights=False)
    assert Path(found.folder, TOOL_USE_TEMPLATE).read_text() == "tools"


def test_too_small_a_disk_is_found_before_the_download(hub, model, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=ALL_BYTES - 1))
    with pytest.raises(SetupError, match=r"GB more in .*cache.*HF_HOME"):
        fetch(model)
    assert not hub.sent


def test_a_plain_folder_is_only_checked(origin):
    model = resolve_model(Model(source=str(origin)))
    assert (model.hub, fetch(model)) == (None, [])
    (origin / SHARDS[1]).unlink()
    with pytest.raises(SetupError, match=f"{SHARDS[1]} is missing"):
        fetch(model)
    shutil.rmtree(origin)
    with pytest.raises(SetupError, match=r"has no folder .*origin.*on every node"):
        fetch(model)
