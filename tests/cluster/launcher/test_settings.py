from decimal import Decimal

import pytest

from baton.errors import SetupError
from cluster.config import load_config, parse_config
from cluster.launcher.settings import prepare_database, router_settings
from tests.support.batches import SECRET
from tests.support.databases import make_key


def settings_for(host="127.0.0.1", **keys):
    return router_settings(parse_config({"models": [{"source": "a"}]} | keys), host)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.7"])
def test_another_address_needs_a_key_or_an_explicit_setting(location, host):
    assert not prepare_database(settings_for("::1", database=location))
    assert not prepare_database(settings_for(host, database=location, listen={"open": True}))
    with pytest.raises(SetupError, match=r"baton keys create.*--open"):
        prepare_database(settings_for(host, database=location))
    make_key(location, "acme")
    assert prepare_database(settings_for(host, database=location))


def test_an_expired_key_neither_opens_a_cluster_nor_lets_it_start_on_another_address(location):
    make_key(location, "acme", expires=1)
    assert prepare_database(settings_for(database=location))
    assert prepare_database(settings_for("0.0.0.0", database=location, listen={"open": True}))
    with pytest.raises(SetupError, match="no API key that is valid"):
        prepare_database(settings_for("0.0.0.0", database=location))


def test_prices_sizes_and_database_urls_are_converted_exactly(tmp_path):
    (tmp_path / "cluster.yaml").write_text(
        "models: [{source: a, price: {input: 0.60, cached_input: 1e-7, output: 3}}]\n"
        "database: sqlite:///data/our.db\naccounts: {'007': , acme: {tokens_per_minute: 1_000}}\n"
        "queue: {max_batch_size: 2MiB}\n"
    )
    config = load_config(tmp_path / "cluster.yaml")
    price, settings = config.models[0].price, router_settings(config, "127.0.0.1")
    assert (price.input, price.cached) == (Decimal("0.6"), Decimal("0.0000001"))
    assert (settings.database, settings.queue.max_batch_size) == (
        f"{tmp_path}/data/our.db",
        2 << 20,
    )
    assert [own.tokens_per_minute for own in settings.account_limits.values()] == [None, 1000]
    assert settings_for(database="postgresql+psycopg://u@db/x").database == "postgresql://u@db/x"


def test_a_webhooks_secret_may_come_from_the_environment_and_must_be_strong(monkeypatch):
    webhooks = [{"url": "https://hooks.test", "secret_env": "HOOK_SECRET"}]
    with pytest.raises(SetupError, match="HOOK_SECRET, which is not set"):
        settings_for(webhooks=webhooks)
    monkeypatch.setenv("HOOK_SECRET", "hunter22")
    with pytest.raises(SetupError, match="24 or more bytes"):
        settings_for(webhooks=webhooks)
    monkeypatch.setenv("HOOK_SECRET", f"whsec_{SECRET.rstrip('=')}\n")
    assert settings_for(webhooks=webhooks).webhooks[0].secret == SECRET
