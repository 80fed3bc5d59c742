"""Serves the double until stdin closes, then removes its folder.

Usage: python -m openshell FOLDER

Prints its ports as a line of JSON, then answers each line of JSON on stdin with one.
"""

import asyncio
import contextlib
import json
import os
import resource
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any

import grpc

from .gateway import Gateway
from .service import handler
from .settings import SETTINGS, Settings


def hold_port(*, shared: bool) -> socket.socket:
    """Binds without listening: connections are refused, and no one else is given the port."""
    held = socket.socket()
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, shared)
    held.bind(("127.0.0.1", 0))
    return held


async def answer(gateway: Gateway, question: dict[str, Any]) -> list[str]:
    if question["ask"] == "play":
        vars(SETTINGS).update(vars(Settings(**question["settings"])))
        return []
    if question["ask"] == "names":
        return sorted(gateway.sandboxes)
    sandbox = gateway.sandboxes.get(question["name"])
    return await sandbox.jail.processes() if sandbox else []


async def main(folder: Path) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65536), most))
    gateway = Gateway(folder)
    server = grpc.aio.server(handlers=[handler(gateway)], options=[("grpc.so_reuseport", 0)])
    ports = {"dev": server.add_insecure_port("127.0.0.1:0")}
    await server.start()
    held = {"down": hold_port(shared=False), "server": hold_port(shared=True)}
    ports |= {name: sock.getsockname()[1] for name, sock in held.items()}
    with contextlib.suppress(BrokenPipeError):
        print(json.dumps(ports), flush=True)
        while line := await asyncio.to_thread(sys.stdin.readline):
            print(json.dumps(await answer(gateway, json.loads(line))), flush=True)
    await asyncio.gather(*(sandbox.jail.stop() for sandbox in gateway.sandboxes.values()))
    # A command may have left folders that their owner cannot enter.
    subprocess.run(["chmod", "-R", "u+rwX", folder], check=False)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


asyncio.run(main(Path(sys.argv[1])))
