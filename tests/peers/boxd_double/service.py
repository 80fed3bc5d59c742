"""Binds the methods to gRPC, with the journal, auth and injected failures in front of each."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import grpc
from boxd._generated import api_pb2 as pb
from google.protobuf.json_format import MessageToDict
from google.protobuf.message_factory import GetMessageClass

from jail_command import JailDownError

from .account import Account
from .creation import Creation
from .execs import Execs
from .files import Files
from .machines import Machines
from .org import Org
from .rules import RefusalError

SERVICE = pb.DESCRIPTOR.services_by_name["BoxdApi"]
KINDS = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, False): grpc.stream_unary_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}


class Api(Account, Creation, Execs, Files, Machines):
    """One region's methods. An RPC with none is UNIMPLEMENTED.

    A method that streams may yield None, to send its headers early.
    """


class Service:
    def __init__(self, org: Org) -> None:
        self._org = org
        # By method: whether the call acts first, and the status.
        self._failures: dict[str, list[tuple[bool, grpc.StatusCode]]] = defaultdict(list)

    def fail_next(self, method: str, after: bool, code: int) -> list[str]:
        """Returns complaints."""
        status = next((each for each in grpc.StatusCode if each.value[0] == code), None)
        if not hasattr(Api, method) or not code or not status:
            return ["no such method or code"]
        self._failures[method].append((after, status))
        return []

    def handler(self, region: str) -> grpc.GenericRpcHandler:
        api = Api(self._org, region)
        handlers = {
            rpc.name: KINDS[rpc.client_streaming, rpc.server_streaming](
                self._adapt(api, rpc),
                GetMessageClass(rpc.input_type).FromString,
                GetMessageClass(rpc.output_type).SerializeToString,
            )
            for rpc in SERVICE.methods
            if hasattr(api, rpc.name)
        }
        return grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)

    def _adapt(self, api: Api, rpc: Any) -> Callable[[Any, Any], Any]:
        async def call(request: Any, context: Any) -> Any:
            try:
                return await self._serve(api, rpc, request, context)
            except JailDownError:
                await context.abort(grpc.StatusCode.UNAVAILABLE, "the VM agent went away")
            except RefusalError as refusal:
                trailers = (("x-boxd-error-reason", refusal.reason),) if refusal.reason else ()
                await context.abort(refusal.code, str(refusal), trailers)
            return None

        return call

    async def _serve(self, api: Api, rpc: Any, request: Any, context: Any) -> Any:
        arguments = [request]
        if rpc.client_streaming:
            rest = aiter(request)
            arguments = [await anext(rest, GetMessageClass(rpc.input_type)()), rest]
        metadata = dict(context.invocation_metadata())
        self._record(rpc.name, api.region, arguments[0], metadata, context.time_remaining())
        self._org.authenticate(metadata.get("authorization", ""))
        method = getattr(api, rpc.name)
        if queue := self._failures[rpc.name]:
            after, code = queue.pop(0)
            with contextlib.suppress(RefusalError):
                if after and rpc.server_streaming:
                    async for _ in method(*arguments):
                        pass
                elif after:
                    await method(*arguments)
            raise RefusalError(code, "injected failure")
        if not rpc.server_streaming:
            return await method(*arguments)
        async with contextlib.aclosing(method(*arguments)) as replies:
            async for reply in replies:
                await (context.send_initial_metadata(()) if reply is None else context.write(reply))
        return None

    def _record(
        self, method: str, region: str, request: Any, metadata: dict[str, str], left: float | None
    ) -> None:
        fields = MessageToDict(request, preserving_proto_field_name=True)
        for field, value in request.ListFields():
            if isinstance(value, bytes):
                short = len(value) <= 4096
                text = value.decode(errors="replace") if short else f"<{len(value)} bytes>"
                fields[field.name] = text
        if method == "Exec":
            fields.pop("data", None)
        line = {
            "method": method,
            "region": region,
            "authorization": metadata.get("authorization"),
            "sdk": metadata.get("x-boxd-py-sdk-version"),
            "deadline_s": None if left is None else round(left),
            "request": fields,
        }
        with (self._org.folder / "journal").open("a") as journal:
            journal.write(json.dumps(line) + "\n")
