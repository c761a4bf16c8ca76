"""Delivers the outbox's events to one URL as signed Standard Webhooks, at least once."""

import asyncio
import logging
import time
from collections import defaultdict
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import aiohttp
import standardwebhooks
from yarl import URL

from router.batch import outbox
from router.settings import Webhook
from router.store.database import Database, Unavailable

logger = logging.getLogger(__name__)

_MAX_EVENTS = 32
_POLL_SECONDS, _TIMEOUT_SECONDS, _MAX_BACKOFF = 0.5, 10, 600


class Notifier:
    def __init__(self, database: Database, webhook: Webhook, lease_seconds: float) -> None:
        self._database, self._url, self._name = database, webhook.url, outbox.webhook_id(webhook)
        self._signer = standardwebhooks.Webhook(webhook.secret or "")
        self._lease_seconds = lease_seconds

    async def run(self) -> None:
        timeout, cookies = aiohttp.ClientTimeout(total=_TIMEOUT_SECONDS), aiohttp.DummyCookieJar()
        async with aiohttp.ClientSession(timeout=timeout, cookie_jar=cookies) as self._session:
            while True:
                with suppress(Unavailable):
                    if await self._deliver_due():
                        continue
                await asyncio.sleep(_POLL_SECONDS)

    async def _deliver_due(self) -> bool:
        """Returns False if no event was due."""
        now, database = time.time(), self._database
        if not (due := await database.read(outbox.due_events, self._name, now, _MAX_EVENTS)):
            return False
        until, batches = now + self._lease_seconds, defaultdict(list)
        leased = await database.write(outbox.lease_events, due, until, durable=False)
        for event in sorted(leased, key=lambda event: event.created):
            batches[event.batch].append(event)
        retries: dict[str, float | None] = {}

        async def in_order(events: list[Any]) -> None:
            for event in events:
                wait = min(2 ** min(event.attempts, 16), _MAX_BACKOFF)
                retries[event.id] = None if await self._deliver(event) else time.time() + wait

        await asyncio.gather(*map(in_order, batches.values()))
        await database.write(outbox.settle_events, retries, durable=False)
        return True

    async def _deliver(self, event: Any) -> bool:
        now = datetime.now(UTC)
        headers = {
            "content-type": "application/json",
            "webhook-id": event.id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": self._signer.sign(event.id, now, event.body),
        }
        try:
            post = self._session.post
            async with post(
                self._url, data=event.body, headers=headers, allow_redirects=False
            ) as reply:
                if 200 <= reply.status < 300:
                    return True
                fault = f"status {reply.status}"
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            fault = type(error).__name__  # the message may contain the URL, which is secret
        logger.warning(
            "The webhook at %s did not take %s: %s.", URL(self._url).host, event.id, fault
        )
        return False
