"""Runs parsing, tokenizing, compiling and image decoding off the event loop, in turns.

`turns.py` decides which job runs, and `pool.py` has the threads. A job that can take long calls
`checkpoint` often. A C call that cannot do so goes to another process, through `helpers.py`.
"""

from router.thread_pool.pool import ThreadPool, ThreadPools, checked, checkpoint

__all__ = ["ThreadPool", "ThreadPools", "checked", "checkpoint"]
