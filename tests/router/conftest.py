import pytest

from tests.router.fixtures import byte_kimi


@pytest.fixture(scope="session")
def byte_spec(tiny, tmp_path_factory):
    return byte_kimi(tiny, tmp_path_factory.mktemp("byte-kimi"))
