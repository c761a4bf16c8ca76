"""Logs a collector's outage when it begins and when it ends, and not at every retry."""

import logging
from collections.abc import Callable
from typing import Any

logger = logging.getLogger(__name__)


class ExporterLog(logging.Handler):
    """Captures the exporters' log, which is the only place where they give a failure's cause."""

    latest = "no cause was given"

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        exporters = logging.getLogger("opentelemetry.exporter")
        exporters.handlers, exporters.propagate = [self], False

    def emit(self, record: logging.LogRecord) -> None:
        self.latest = record.getMessage()[:500]


class Outages:
    def __init__(self, signal: str, exporter_log: ExporterLog) -> None:
        self._signal, self._exporter_log = signal, exporter_log
        self.is_down = False

    def export(self, export: Callable[[Any], Any], data: Any) -> bool:
        """Returns whether the export succeeded."""
        try:
            has_failed, cause = export(data).name != "SUCCESS", self._exporter_log.latest
        except Exception as error:  # its text may quote a header, and so a secret
            has_failed, cause = True, type(error).__name__
        was_down, self.is_down = self.is_down, has_failed
        if self.is_down and not was_down:
            logger.warning("The collector takes no %s, which are dropped: %s", self._signal, cause)
        elif was_down and not self.is_down:
            logger.warning("The collector takes %s again.", self._signal)
        return not has_failed
