"""Runs the real ShoreGuard command line until stdin closes.

Usage: shoreguard_server.py PORT KEYS_FILE
"""

import contextlib
import os
import sys
import threading
from pathlib import Path

from shoreguard.cli import cli


def make_keys(keys: Path) -> None:
    """Works in a fork, which shares the slow imports but leaves the server no state."""
    if pid := os.fork():
        if os.waitpid(pid, 0)[1]:
            sys.exit("could not make the API keys")
        return
    with keys.open("w") as file, contextlib.redirect_stdout(file):
        for role in ("admin", "operator", "viewer"):
            cli(["create-service-principal", role, "--role", role], standalone_mode=False)
    os._exit(0)


def exit_with_stdin() -> None:
    while os.read(0, 1):
        pass
    os._exit(0)


def main() -> None:
    port, keys = sys.argv[1], Path(sys.argv[2])
    if not keys.exists():
        import shoreguard.api.auth  # noqa: F401

        make_keys(keys)
    threading.Thread(target=exit_with_stdin, daemon=True).start()
    cli(["--host", "127.0.0.1", "--port", port, "--no-reload"])


if __name__ == "__main__":
    main()
