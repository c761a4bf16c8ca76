import os

import pytest
import torch
from hypothesis import settings

from cluster.config import DEFAULT_MODEL, Model
from cluster.planning.models import resolve_model
from tests.support.databases import Postgres, fresh_sqlite
from tests.support.kimi import write_tiny_kimi
from tests.support.models import write_tiny_model
from tests.support.needs import need
from tests.support.paths import ROOT
from tests.support.rig import impatient
from tests.support.scripted import ScriptedRig, write_agent_kimi

# In-process workers get the launcher's settings too.
os.environ["UCX_NET_DEVICES"] = "lo"
os.environ["NIXL_LOG_LEVEL"] = "WARN"
for name in ("BATON_DATABASE", "BATON_URL", "BATON_API_KEY"):  # those of a real cluster
    os.environ.pop(name, None)
torch.set_num_threads(1)
settings.register_profile("untimed", deadline=None)
settings.load_profile("untimed")


def pytest_collection_modifyitems(items):
    """The longest files go first, so that pytest's two processes finish at about one time."""
    items.sort(key=lambda item: item.path.parent.name != "e2e")


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    return resolve_model(Model(source=str(tiny_folder), name="tiny", dtype="bfloat16"))


@pytest.fixture(scope="session")
def kimi_and_oracle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kimi")
    oracle = write_tiny_kimi(folder)
    return resolve_model(Model(source=str(folder), name="kimi")), oracle


@pytest.fixture(scope="session")
def kimi(kimi_and_oracle):
    return kimi_and_oracle[0]


@pytest.fixture(scope="session")
def agent_kimi(tmp_path_factory):
    return write_agent_kimi(tmp_path_factory.mktemp("agent"))


@pytest.fixture
async def scripted(agent_kimi):
    async with ScriptedRig(impatient(agent_kimi)) as rig:
        yield rig


@pytest.fixture(scope="session")
def smol():
    """The default model's real weights, downloaded once."""
    return resolve_model(Model(source=DEFAULT_MODEL))


@pytest.fixture(scope="session")
def granite():
    return resolve_model(Model(source="ibm-granite/granite-3.1-1b-a400m-instruct"))


@pytest.fixture(scope="session")
def smolvlm():
    return resolve_model(Model(source="HuggingFaceTB/SmolVLM-256M-Instruct"))


@pytest.fixture(scope="session")
def shared_kimi():
    """Moonshot's tokenizer, config and test data. They are other people's work, and kept apart."""
    folder = ROOT.parent / "shared" / "kimi"
    need(folder.is_dir(), "Moonshot's files are not in ../shared/kimi")
    return folder


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def location(request):
    """A new database, of each kind in turn."""
    if request.param == "sqlite":
        return fresh_sqlite()
    return request.getfixturevalue("postgres").fresh()
