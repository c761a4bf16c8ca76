"""Listing keys sums all their budgets at once."""

from datetime import UTC, datetime
from decimal import Decimal

from sqlalchemy import insert

from router.accounts.keys import create_key, id_of
from router.accounts.quotas import Budget, Quota
from router.admin.keys import get_key, list_keys
from router.store.tables import PRICES, TOKENS, daily_key_usage

NOW = datetime(2030, 3, 2, 12, tzinfo=UTC).timestamp()


def test_a_list_gives_each_key_what_it_spent_in_its_own_period(store):
    prices = dict(zip(PRICES, ("2", "1", "4"), strict=True))
    tokens = dict(zip(TOKENS, (10**6, 500_000, 250_000), strict=True))  # $2.50 at those prices
    with store.database.writing() as connection:
        for n, (account, period) in enumerate([("a", "day"), ("b", "month"), ("b", None)]):
            quota = Quota(budget=period and Budget(Decimal(9), period))
            key = id_of(create_key(connection, account, n, quota=quota))
            for day in ("2030-02-28", "2030-03-01", "2030-03-02"):
                row = {"account": account, "key": key, "day": day, "model": "m", "requests": 1}
                rows = [row | tokens | prices, row | tokens | prices | {"output_price": "0"}]
                connection.execute(insert(daily_key_usage), rows)
        create_key(connection, "b", 3, quota=Quota(budget=Budget(Decimal(9), "day")))
    listed = store.do(list_keys, None, NOW).keys
    assert [key.budget and key.budget.spent for key in listed] == ["4", "8", None, "0"]
    assert listed == [store.do(get_key, key.id, NOW) for key in listed]
    assert store.do(list_keys, "b", NOW).keys == listed[1:]
