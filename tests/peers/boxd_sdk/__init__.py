"""Scripts that drive boxd's official SDK. The harness starts them."""

import os
import time
from collections.abc import Callable

from boxd import Boxd


def connect(key: str | None = None) -> Boxd:
    """Names the key and URL outright, so that the SDK never falls back on the real service."""
    return Boxd(api_key=key or os.environ["BOXD_API_KEY"], base_url=os.environ["BOXD_BASE_URL"])


def until(holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + 30
    while not holds():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)
