"""Serves the double until stdin closes, then removes its folder.

Usage: python -m boxd_double FOLDER Current|Tls|Old

Prints its URL and key as a line of JSON, then answers each line of JSON on stdin with one.
"""

import asyncio
import contextlib
import json
import os
import resource
import sys
from pathlib import Path
from typing import Any

import grpc

from certificates import make_certificates

from .account import HOME_REGION
from .front import Front
from .machine import STATES, in_background
from .org import Org, remove_tree
from .service import Service

FORCED_HOLD = 1.5
OPTIONS = [
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", 4 << 20),
    ("grpc.http2.max_ping_strikes", 0),
]


async def answer(org: Org, service: Service, question: dict[str, Any]) -> list[str]:
    """An order is answered with its complaints."""
    machine = org.find(question.get("name", ""))
    match question["ask"]:
        case "names":
            return sorted(org.machines)
        case "exchanges":
            return [str(org.exchanges)]
        case "processes":
            return await machine.jail.processes() if machine else []
        case "fail_next":
            return service.fail_next(question["method"], question["after"], question["code"])
        case "set_delay":
            org.delays[question["delay"]] = question["seconds"]
        case "networks":
            return machine.traits.networks if machine else ["no such machine"]
        case "join" if machine:
            machine.traits.networks.append(question["network"])
        case "expire_tokens":
            org.tokens.clear()
        case "skip_ahead":
            await org.skip_ahead(question["seconds"])
        case "set_state":
            state = "destroyed" if question["state"] == "missing" else question["state"]
            if not machine or state not in STATES:
                return ["no such machine or state"]
            await machine.enter(state, FORCED_HOLD)
    return []


async def keep_time(org: Org) -> None:
    while True:
        await asyncio.sleep(0.05)
        await org.fire_timers()


async def main(folder: Path, mode: str) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65536), most))
    org = Org(folder, old=mode == "Old")
    service = Service(org)
    context = make_certificates(folder, [])
    context.set_alpn_protocols(["h2", "http/1.1"])
    tls, origin = (context, "https://localhost") if mode == "Tls" else (None, "http://127.0.0.1")
    servers = []
    for region in (HOME_REGION, "nyc"):
        server = grpc.aio.server(handlers=[service.handler(region)], options=OPTIONS)
        front = Front(org, server.add_insecure_port("127.0.0.1:0"))
        await server.start()
        public = await asyncio.start_server(front.serve, "127.0.0.1", 0, ssl=tls)
        org.endpoints[region] = f"{origin}:{public.sockets[0].getsockname()[1]}"
        servers += [server, public]
    in_background(keep_time(org))
    with contextlib.suppress(BrokenPipeError):
        print(json.dumps({"url": org.endpoints[HOME_REGION], "key": org.key}), flush=True)
        while line := await asyncio.to_thread(sys.stdin.readline):
            print(json.dumps(await answer(org, service, json.loads(line))), flush=True)
    await asyncio.gather(*(machine.enter("destroyed") for machine in org.machines.values()))
    remove_tree(folder)
    os._exit(0)


asyncio.run(main(Path(sys.argv[1]), sys.argv[2]))
