"""Lets the ranks of a torch.distributed job share one solve, also where they share no disk.

It goes through the job's key-value store and not a collective, because ranks need not plan at the same time, or
at all. No rank waits for one that has not taken the work on.
"""

import json
import logging
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from .._core.progress import for_all_ranks
from . import private

log = logging.getLogger("checkmate_py")

_POLL_S = 0.05


def once_for_all(key: str, work: Callable[[], Any]) -> Any:
    """The JSON data that `work` gave on the first rank to ask for `key`. None if it failed on another rank."""
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return work()
    store, result = dist.PrefixStore(f"checkmate_py/{key}", private.default_store()), None
    if store.add("asked", 1) == 1:
        try:
            with for_all_ranks():
                result = work()
            return result
        finally:
            store.set("result", json.dumps(result))
    deadline = time.monotonic() + private.default_store().timeout.total_seconds()
    while not store.check(["result"]):
        if time.monotonic() > deadline:
            log.warning("The rank that took on this plan has not answered within the job's timeout. Planning here.")
            return None
        time.sleep(_POLL_S)
    return json.loads(store.get("result"))
