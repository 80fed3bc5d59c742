"""Runs a command in a machine for as long as its call lasts."""

import asyncio
import contextlib
import signal
from collections.abc import AsyncGenerator, AsyncIterator

from boxd._generated import api_pb2 as pb
from grpc import StatusCode

from jail_command import Command, JailDownError, Stream

from .machine import Machine, in_background
from .org import Region
from .rules import RefusalError, require

GRACE = 0.5


class Process:
    """A command that is ended, with its group, if the block is left before it exits."""

    def __init__(
        self, machine: Machine, argv: list[str], stdin: AsyncIterator[bytes], tty: bool = False
    ) -> None:
        self._machine = machine
        self._argv = argv
        self._stdin = stdin
        self._tty = tty

    async def __aenter__(self) -> Process:
        machine = self._machine
        await machine.reach()
        self._boot = machine.boot
        self._starting = asyncio.create_task(
            machine.jail.run(self._argv, machine.environment(), tty=self._tty)
        )
        self._feeding = asyncio.create_task(self._feed())
        try:
            self._command = await asyncio.shield(self._starting)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._feeding.cancel()
        in_background(self._finish())

    @property
    def exit_code(self) -> int:
        return self._command.exit_code or 0

    async def output(self) -> AsyncGenerator[tuple[Stream, bytes]]:
        while output := await self._command.read():
            self._machine.touch()
            yield output
        if self._machine.boot != self._boot:
            raise JailDownError

    async def _feed(self) -> None:
        command = await asyncio.shield(self._starting)
        async for data in self._stdin:
            self._machine.touch()
            await command.write(data)
        command.close_stdin()

    async def _finish(self) -> None:
        await asyncio.gather(self._feeding, return_exceptions=True)
        with contextlib.suppress(JailDownError):
            command = await self._starting
            if command.exit_code is not None:
                return command.detach()
            try:
                await self._signal(command, signal.SIGTERM)
            finally:
                command.detach()
            await asyncio.sleep(GRACE)
            await self._signal(command, signal.SIGKILL)

    async def _signal(self, command: Command, number: int) -> None:
        # After a reboot the number belongs to some other process.
        if self._machine.boot == self._boot:
            await self._machine.jail.signal_group(command, number)


class Execs(Region):
    async def Exec(
        self, first: pb.ExecChunk, rest: AsyncIterator[pb.ExecChunk]
    ) -> AsyncGenerator[pb.ExecChunk | None]:
        machine = self.machine(first.vm_id)
        require(first.command, "the first chunk needs a command")
        if "\0" in first.command:
            raise RefusalError(StatusCode.INVALID_ARGUMENT, "the command holds a NUL")
        stdin = (chunk.data async for chunk in rest if chunk.stdin)
        async with Process(machine, ["sh", "-c", first.command], stdin, first.tty) as process:
            yield None
            silent = True
            async for stream, data in process.output():
                silent = False
                yield pb.ExecChunk(data=data, is_stderr=stream == "stderr")
        # Success has no marker, but the SDKs take a stream with no chunk at all for a failure.
        if process.exit_code or silent:
            yield pb.ExecChunk(exit_code=process.exit_code)
