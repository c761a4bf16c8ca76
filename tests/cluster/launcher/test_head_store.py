"""What a head keeps between its starts, and the folder through which a node's routers drain."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from baton.errors import SetupError
from cluster.launcher.head_store import HeadStore, Start
from cluster.launcher.node_environment import control_folder
from router.settings import CONTROL_VARIABLE

START = Start(["ray", "start", "--head"], {"PGPASSWORD": "secret"}, "/")


def test_a_new_cluster_empties_the_store_but_never_under_a_running_head(tmp_path):
    store = HeadStore(tmp_path / "head")
    with pytest.raises(SetupError, match="no head to resume"):
        store.load()
    store.reset(START)
    assert (store.load(), store.folder.stat().st_mode & 0o777) == (START, 0o700)
    (data := Path(store.variables["RAY_gcs_storage_path"])).mkdir()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env=os.environ | store.variables):
        with pytest.raises(SetupError, match="A head is running"):
            store.reset(START)
        assert data.exists()
    store.reset(START)
    assert not data.exists()


def test_rays_list_of_machines_outlives_its_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    launch = {"cluster_name": "ours", "provider": {"type": "local"}}
    (tmp_path / "ray_bootstrap_config.yaml").write_text(json.dumps(launch))
    (state := tmp_path / "ray/cluster-ours.state").parent.mkdir()
    state.write_text("machines")
    store = HeadStore(tmp_path / "head")
    store.reset(START)
    store.keep_list_of_machines()
    shutil.rmtree(state.parent)
    store.keep_list_of_machines()
    assert state.read_text() == "machines"


def test_the_control_folder_is_private(tmp_path, monkeypatch):
    monkeypatch.setenv(CONTROL_VARIABLE, str(tmp_path / "control"))
    assert control_folder().stat().st_mode & 0o777 == 0o700
    control_folder().chmod(0o777)
    with pytest.raises(SetupError, match="only this user can open"):
        control_folder()
