"""A long-lived bubblewrap sandbox that stands in for one remote machine."""

import asyncio
import json
import os
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from jail_command import Command, JailDownError, receive
from jail_init import PROXY_PORT
from jail_proxy import Egress

HERE = Path(__file__).resolve().parent
CLAUDE = HERE.parents[1] / ".tools/claude/node_modules/.bin/claude"
CODEX = HERE.parents[1] / ".tools/codex/node_modules/@openai"
OLDEST_CLAUDE = HERE.parents[1] / ".tools/claude-oldest/node_modules/.bin/claude"
PATH = "/usr/local/bin:/usr/bin:/bin"
UID = "1000"


class Jail:
    """Keeps its files in `disk`, as `home` and `tmp`. Calls `on_death` if the entrypoint dies.

    The user is named after the last part of `home`.
    """

    def __init__(self, disk: Path, home: str, egress: Egress, on_death: Callable[[], None]) -> None:
        # What /usr/local/bin holds.
        self.programs = {"claude": CLAUDE}
        self.programs |= {path.name: path for path in CODEX.glob("*/vendor/*/bin/codex*")}
        self._disk = disk
        self._home = home
        self._user = Path(home).name
        self._egress = egress
        self._on_death = on_death
        self._control: socket.socket | None = None
        self._watcher: asyncio.Task[None] | None = None

    async def start(self) -> None:
        self._lay_out_disk()
        control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *self._arguments(),
                str(theirs.fileno()),
                env=self._environment(),
                pass_fds=[theirs.fileno()],
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.DEVNULL,
            )
        _, (listener,) = await receive(control)
        proxy = await asyncio.start_server(self._egress.serve, sock=socket.socket(fileno=listener))
        self._control = control
        self._watcher = asyncio.create_task(self._watch(process, proxy))

    async def stop(self) -> None:
        """Ends every process and keeps the disk."""
        self._hang_up()
        if self._watcher:
            await asyncio.shield(self._watcher)

    async def restart(self) -> None:
        await self.stop()
        await self.start()

    async def freeze(self) -> None:
        await self._ask(op="signal", target=-1, signal=signal.SIGSTOP)

    async def thaw(self) -> None:
        await self._ask(op="signal", target=-1, signal=signal.SIGCONT)

    async def signal_group(self, command: Command, number: int) -> None:
        await self._ask(op="signal", target=-command.pid, signal=number)

    async def processes(self) -> list[str]:
        """The command lines alive, without pid 1."""
        try:
            return await self._ask(op="list")
        except JailDownError:
            return []

    async def run(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        *,
        tty: bool = False,
        size: tuple[int, int] = (24, 80),
    ) -> Command:
        """Starts a command in a session of its own, in the home folder."""
        channel = self._send(op="run", argv=list(argv), env=dict(env), tty=tty, size=size)
        pid, fds = await receive(channel)
        return Command(channel, pid, fds)

    async def _ask(self, **request: object) -> list[str]:
        with self._send(**request) as channel:
            lines, _ = await receive(channel)
        return list(lines)

    def _send(self, **request: object) -> socket.socket:
        if not self._control:
            raise JailDownError
        channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        # In a file, as a long command line would not fit in a packet.
        with theirs, tempfile.TemporaryFile("w+") as body:
            json.dump(request, body)
            body.flush()
            try:
                socket.send_fds(self._control, [b"."], [body.fileno(), theirs.fileno()])
            except OSError as error:
                raise JailDownError from error
        return channel

    def _hang_up(self) -> None:
        # Pid 1 exits when this socket closes, and the kernel then kills the rest.
        if self._control:
            self._control.close()
            self._control = None

    async def _watch(self, process: asyncio.subprocess.Process, proxy: asyncio.Server) -> None:
        await process.wait()
        proxy.close()
        proxy.abort_clients()
        if self._control:
            self._hang_up()
            self._on_death()

    def _lay_out_disk(self) -> None:
        for folder in ("home", "tmp", "etc"):
            (self._disk / folder).mkdir(parents=True, exist_ok=True)
        for name, text in {
            "passwd": f"{self._user}:x:{UID}:{UID}::{self._home}:/bin/bash",
            "group": f"{self._user}:x:{UID}:",
            "hosts": "127.0.0.1 localhost",
            "profile": f"export PATH={PATH}",
        }.items():
            (self._disk / "etc" / name).write_text(text + "\n")

    def _environment(self) -> dict[str, str]:
        proxy = f"http://127.0.0.1:{PROXY_PORT}"
        egress = {"HTTP_PROXY": proxy, "HTTPS_PROXY": proxy, "NO_PROXY": "localhost,127.0.0.1"}
        lower = {name.lower(): value for name, value in egress.items()}
        user = {"HOME": self._home, "USER": self._user, "SHELL": "/bin/bash"}
        return {"PATH": PATH, "LANG": "C.UTF-8"} | user | egress | lower

    def _arguments(self) -> list[str]:
        args = [shutil.which("bwrap") or "bwrap", "--unshare-all", "--unshare-user", "--as-pid-1"]
        args += ["--die-with-parent", "--new-session", "--cap-drop", "ALL"]
        args += ["--uid", UID, "--gid", UID, "--hostname", self._user]
        args += ["--proc", "/proc", "--dev", "/dev"]
        # What the host has in /usr/local, such as another Claude Code, stays out.
        args += ["--ro-bind", "/usr", "/usr", "--tmpfs", "/usr/local"]
        for path in map(Path, ("/bin", "/sbin", "/lib", "/lib64")):
            if path.is_symlink():
                args += ["--symlink", str(path.readlink()), str(path)]
            else:
                args += ["--ro-bind-try", str(path), str(path)]
        for shared in ("/etc/alternatives", "/etc/ld.so.cache", "/etc/ssl/certs"):
            args += ["--ro-bind-try", shared, shared]
        for file in (self._disk / "etc").iterdir():
            args += ["--ro-bind", str(file), f"/etc/{file.name}"]
        for name, program in self.programs.items():
            args += ["--ro-bind", str(program.resolve()), f"/usr/local/bin/{name}"]
        if node := shutil.which("node"):
            args += ["--ro-bind", os.path.realpath(node), "/usr/local/bin/node"]
        args += ["--ro-bind", sys.base_prefix, "/opt/python"]
        args += ["--ro-bind", str(HERE / "jail_init.py"), "/opt/init.py"]
        args += ["--bind", str(self._disk / "home"), self._home, "--chdir", self._home]
        args += ["--bind", str(self._disk / "tmp"), "/tmp"]
        args += ["--remount-ro", "/usr/local", "--remount-ro", "/"]
        python = "/opt/python/bin/python{}.{}".format(*sys.version_info)
        return [*args, python, "-I", "-S", "/opt/init.py"]
