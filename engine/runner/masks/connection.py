"""A worker's end of a grammar's process: it starts, measures and kills it, and passes messages."""

import asyncio
import ctypes
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

import msgspec
import psutil

from baton.errors import SetupError
from engine.runner.masks import process
from engine.runner.masks.messages import HEADER, TokenizerSpec, framed

T = TypeVar("T")

_FORK_BYTES = 4 << 20  # of the pages that it shares at first, a process copies about this much
_READ_BYTES = 4 << 20
_libc = ctypes.CDLL(None)


class _ForkServer:
    """A worker cannot fork itself, since it has threads and perhaps a GPU. This ends with it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._server: subprocess.Popen[bytes] | None = None

    def fork(self, tokenizer: TokenizerSpec) -> socket.socket:
        ours, theirs = socket.socketpair()
        with self._lock, theirs, suppress(ConnectionError):  # the caller then finds `ours` closed
            if self._server is None or self._server.poll() is not None:
                self._start()
            socket.send_fds(self._control, [msgspec.msgpack.encode(tokenizer)], [theirs.fileno()])
        return ours

    def _start(self) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        settings = {"PYTHONPATH": os.pathsep.join(sys.path), "TOKENIZERS_PARALLELISM": "false"}
        environment = os.environ | settings
        with theirs:
            command = [sys.executable, "-P", "-m", process.__name__]
            self._server = subprocess.Popen(command, stdin=theirs.fileno(), env=environment)


_fork_server = _ForkServer()


def load_tokenizer(tokenizer: TokenizerSpec) -> None:
    """Blocks for about a second, which the first grammar is then spared."""
    with _fork_server.fork(tokenizer) as link:
        if not link.recv(64):
            raise SetupError("The process for grammars could not start. The log has its error.")


class Connection:
    """Raises `EOFError` or `OSError` once the process has ended."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, pid: int):
        self._reader, self._writer = reader, writer
        try:
            self.process = psutil.Process(pid)
            self._shared_bytes = self._anonymous_bytes()
        except psutil.Error as error:
            raise EOFError from error
        self._cpu_seconds, self.memory_bytes = 0.0, _FORK_BYTES
        self._clock = ctypes.c_int()  # psutil's CPU times are in ticks of 10 ms
        if _libc.clock_getcpuclockid(pid, ctypes.byref(self._clock)):
            raise EOFError

    def send(self, message: object) -> None:
        if self._writer.is_closing():
            raise EOFError
        self._writer.write(framed(message))

    async def receive(self, kind: type[T]) -> T:
        return await _receive(self._reader, kind)

    def take_cpu_seconds(self) -> float:
        """Returns what the process has used since the last call."""
        before = self._cpu_seconds
        with suppress(OSError):
            self._cpu_seconds = time.clock_gettime(self._clock.value)
        return self._cpu_seconds - before

    def measure_memory(self) -> None:
        with suppress(psutil.Error):
            self.memory_bytes = _FORK_BYTES + max(self._anonymous_bytes() - self._shared_bytes, 0)

    def _anonymous_bytes(self) -> int:
        memory = self.process.memory_info()
        return memory.rss - memory.shared


@asynccontextmanager
async def new_process(tokenizer: TokenizerSpec) -> AsyncIterator[Connection]:
    link = _fork_server.fork(tokenizer)
    reader, writer = await asyncio.open_unix_connection(sock=link, limit=_READ_BYTES)
    try:
        connection = Connection(reader, writer, await _receive(reader, int))
        try:
            yield connection
        finally:
            with suppress(psutil.Error):
                connection.process.kill()
    finally:
        writer.transport.abort()


async def _receive(reader: asyncio.StreamReader, kind: type[T]) -> T:
    (size,) = HEADER.unpack(await reader.readexactly(HEADER.size))
    return msgspec.msgpack.decode(await reader.readexactly(size), type=kind)
