"""The host's end of a command that runs in a jail."""

import asyncio
import contextlib
import json
import os
import select
import socket
import termios
from collections.abc import Collection
from typing import Any, Literal

type Stream = Literal["stdout", "stderr"]

# How long output may stay quiet after the exit, if a background process holds it open.
LINGER = 0.25
# The event loop keeps only weak references to tasks.
_draining: set[asyncio.Task[None]] = set()


class JailDownError(Exception):
    """The jail is not running."""


async def wait_for(fds: Collection[int], *, write: bool = False) -> int:
    """Returns the first of `fds` to become ready."""
    loop = asyncio.get_running_loop()
    ready: asyncio.Future[int] = loop.create_future()

    def wake(fd: int) -> None:
        if not ready.done():
            ready.set_result(fd)

    for fd in fds:
        (loop.add_writer if write else loop.add_reader)(fd, wake, fd)
    try:
        return await ready
    finally:
        for fd in fds:
            (loop.remove_writer if write else loop.remove_reader)(fd)


async def receive(channel: socket.socket) -> tuple[Any, list[int]]:
    """Reads one message from the jail's pid 1, with the descriptors that it carries."""
    await wait_for([channel.fileno()])
    try:
        message, fds, _, _ = socket.recv_fds(channel, 1 << 18, 3)
    except OSError as error:
        raise JailDownError from error
    if not message:
        raise JailDownError
    return json.loads(message), fds


class Command:
    """A running command. Nothing here signals it. Call `detach` when done with it."""

    def __init__(self, channel: socket.socket, pid: int, fds: list[int]) -> None:
        for fd in fds:
            os.set_blocking(fd, False)
        self.pid = pid
        self.exit_code: int | None = None
        self._channel = channel
        self._stdin: int | None = fds[0]
        self._outputs = fds[1:]
        names: tuple[Stream, ...] = ("stdout", "stderr")
        self._open = dict(zip(self._outputs, names, strict=False))

    async def write(self, data: bytes) -> None:
        """Sends input, which is dropped once nothing can read it."""
        rest = memoryview(data)
        while rest and self._stdin is not None:
            try:
                rest = rest[os.write(self._stdin, rest) :]
            except BlockingIOError:
                await wait_for([self._stdin], write=True)
            except OSError:
                return

    def close_stdin(self) -> None:
        """Ends a pipe's input. A PTY does not notice."""
        if self._stdin is not None:
            asyncio.get_running_loop().remove_writer(self._stdin)
            os.close(self._stdin)
            self._stdin = None

    def resize(self, rows: int, columns: int) -> None:
        with contextlib.suppress(termios.error):
            termios.tcsetwinsize(self._outputs[0], (rows, columns))

    async def read(self) -> tuple[Stream, bytes] | None:
        """The next output, or None once the command has ended and `exit_code` is set."""
        while self._open or self.exit_code is None:
            if self.exit_code is None:
                fd = await wait_for([*self._open, self._channel.fileno()])
            else:
                try:
                    fd = await asyncio.wait_for(wait_for([*self._open]), LINGER)
                except TimeoutError:
                    # A stalled event loop can time out with output still waiting.
                    if not self._has_output():
                        return None
                    continue
            if fd not in self._open:
                try:
                    self.exit_code, _ = await receive(self._channel)
                except JailDownError:
                    self.exit_code = 137
            elif data := self._take(fd):
                return self._open[fd], data
        return None

    def detach(self) -> None:
        """Discards further output, so the command meets neither SIGPIPE nor a hang-up."""
        self.close_stdin()
        task = asyncio.create_task(self._drain())
        _draining.add(task)
        task.add_done_callback(_draining.discard)

    def _has_output(self) -> bool:
        poll = select.poll()
        for fd in self._open:
            poll.register(fd, select.POLLIN)
        return bool(poll.poll(0))

    def _take(self, fd: int) -> bytes:
        data = b""
        try:
            # A PTY gives 4 KiB a read, which would make for very many small messages.
            while len(data) < 32768 and (more := os.read(fd, 32768)):
                data += more
        except BlockingIOError:
            return data
        except OSError:
            pass  # A PTY ends with EIO.
        if not data:
            del self._open[fd]
        return data

    async def _drain(self) -> None:
        while await self.read():
            pass
        while self._open:
            self._take(await wait_for([*self._open]))
        self._channel.close()
        for fd in self._outputs:
            os.close(fd)
