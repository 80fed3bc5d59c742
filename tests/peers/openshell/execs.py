"""Turns a running command into a stream of exec events."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine

from shoreguard.client._proto import openshell_pb2 as pb

from jail_command import Command


async def feed_once(command: Command, data: bytes) -> None:
    await command.write(data)
    command.close_stdin()


async def feed_stream(command: Command, inputs: AsyncIterator[pb.ExecSandboxInput]) -> None:
    async for item in inputs:
        if item.HasField("resize"):
            command.resize(item.resize.rows, item.resize.cols)
        await command.write(item.stdin)
    command.close_stdin()


async def relay(
    command: Command, feed: Coroutine[None, None, None], seconds: int
) -> AsyncGenerator[pb.ExecSandboxEvent]:
    """Neither a timeout nor a cancelled call signals the command: it keeps running."""
    feeding = asyncio.create_task(feed)
    deadline = asyncio.get_running_loop().time() + seconds if seconds else None
    try:
        while True:
            async with asyncio.timeout_at(deadline):
                output = await command.read()
            if not output:
                break
            stream, data = output
            if stream == "stdout":
                yield pb.ExecSandboxEvent(stdout=pb.ExecSandboxStdout(data=data))
            else:
                yield pb.ExecSandboxEvent(stderr=pb.ExecSandboxStderr(data=data))
    except TimeoutError:
        pass
    finally:
        code = 124 if command.exit_code is None else command.exit_code
        feeding.add_done_callback(lambda _: command.detach())
        feeding.cancel()
    yield pb.ExecSandboxEvent(exit=pb.ExecSandboxExit(exit_code=code))
