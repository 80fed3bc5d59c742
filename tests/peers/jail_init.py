"""Pid 1 of a jail: starts the entrypoint, runs commands for the host and reaps orphans.

Each request brings two descriptors: a file of JSON, and a socket for the replies.
"""

import contextlib
import fcntl
import json
import os
import select
import signal
import socket
import sys
import termios
from pathlib import Path
from typing import Any

PROXY_PORT = 3128


def spawn(argv: list[str], env: dict[str, str], stdio: list[int], tty: bool = False) -> int:
    if pid := os.fork():
        return pid
    try:
        os.setsid()
        for target, fd in enumerate(stdio):
            os.dup2(fd, target)
        if tty:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        os.closerange(3, 65536)
        # Python ignores these, and an ignored signal stays so across exec.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        os.execvpe(argv[0], argv, env)
    except (OSError, ValueError) as error:
        os.write(2, f"{argv[0]}: {error}\n".encode())
    finally:
        os._exit(127)


def reply(channel: socket.socket, value: object, fds: list[int] | None = None) -> None:
    # The host may have stopped listening.
    with contextlib.suppress(OSError):
        socket.send_fds(channel, [json.dumps(value).encode()], fds or [])


def run(request: dict[str, Any], channel: socket.socket) -> int:
    if request["tty"]:
        master, slave = os.openpty()
        termios.tcsetwinsize(master, request["size"])
        inner, outer = [slave] * 3, [master] * 2
    else:
        stdin, stdout, stderr = os.pipe(), os.pipe(), os.pipe()
        inner, outer = [stdin[0], stdout[1], stderr[1]], [stdin[1], stdout[0], stderr[0]]
    pid = spawn(request["argv"], {**os.environ, **request["env"]}, inner, request["tty"])
    reply(channel, pid, outer)
    for fd in {*inner, *outer}:
        os.close(fd)
    return pid


def command_lines() -> list[str]:
    lines = []
    for pid in sorted(int(name) for name in os.listdir("/proc") if name.isdigit())[1:]:
        with contextlib.suppress(OSError):
            # A zombie's is empty.
            if raw := Path(f"/proc/{pid}/cmdline").read_bytes().rstrip(b"\0"):
                lines.append(raw.replace(b"\0", b" ").decode(errors="replace"))
    return lines


def answer(body: int, channel: socket.socket, running: dict[int, socket.socket]) -> None:
    with open(body, "rb") as file:
        file.seek(0)
        request = json.load(file)
    if request["op"] == "run":
        running[run(request, channel)] = channel
        return
    with channel:
        if request["op"] == "signal":
            with contextlib.suppress(ProcessLookupError):
                os.kill(request["target"], request["signal"])
        reply(channel, command_lines())


def main() -> None:
    control = socket.socket(fileno=int(sys.argv[1]))
    # With no handler, no signal from inside reaches pid 1.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    entrypoint = spawn(["sleep", "infinity"], dict(os.environ), [0, 1, 1])
    # The host accepts on this socket itself, so no relay has to live in here.
    with socket.create_server(("127.0.0.1", PROXY_PORT)) as proxy:
        reply(control, "ready", [proxy.fileno()])

    running: dict[int, socket.socket] = {}
    while True:
        ready = select.select([control.fileno(), woken], [], [])[0]
        if woken in ready:
            os.read(woken, 4096)
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            if child[0] == entrypoint:
                return
            if channel := running.pop(child[0], None):
                code = os.waitstatus_to_exitcode(child[1])
                with channel:
                    reply(channel, code if code >= 0 else 128 - code)
        if control.fileno() in ready:
            message, fds, _, _ = socket.recv_fds(control, 1, 2)
            if not message:
                return
            answer(fds[0], socket.socket(fileno=fds[1]), running)


if __name__ == "__main__":
    main()
