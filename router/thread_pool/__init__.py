"""Runs parsing, tokenizing, compiling and image decoding off the event loop, in turns.

`turns.py` decides which job runs, and `pool.py` has the threads. A job that can take long has
`checkpoints.py` in its loops. Work that cannot goes to another process, through `helpers.py`.
"""

from router.thread_pool.checkpoints import checked, checkpoint
from router.thread_pool.pool import ThreadPool, ThreadPools

__all__ = ["ThreadPool", "ThreadPools", "checked", "checkpoint"]
