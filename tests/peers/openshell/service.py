"""Binds the gateway's methods to gRPC. An RPC with no method is UNIMPLEMENTED."""

import contextlib
from collections.abc import Callable
from typing import Any

import grpc
from google.protobuf.message_factory import GetMessageClass
from shoreguard.client._proto import openshell_pb2 as pb

from .gateway import Gateway
from .rules import RefusalError, require
from .settings import SETTINGS


def handler(gateway: Gateway) -> grpc.GenericRpcHandler:
    service = pb.DESCRIPTOR.services_by_name["OpenShell"]
    handlers = {}
    for rpc in service.methods:
        if not (method := getattr(gateway, rpc.name, None)):
            continue
        if rpc.client_streaming:
            kind = grpc.stream_stream_rpc_method_handler
        elif rpc.server_streaming:
            kind = grpc.unary_stream_rpc_method_handler
        else:
            kind = grpc.unary_unary_rpc_method_handler
        handlers[rpc.name] = kind(
            _adapt(method, rpc.server_streaming),
            GetMessageClass(rpc.input_type).FromString,
            GetMessageClass(rpc.output_type).SerializeToString,
        )
    return grpc.method_handlers_generic_handler(service.full_name, handlers)


def _adapt(method: Callable[[Any], Any], streams: bool) -> Callable[[Any, Any], Any]:
    async def call(request: Any, context: Any) -> Any:
        try:
            is_scoped = SETTINGS.is_at_least(0, 1, 0) and method.__name__ != "Health"
            require(not is_scoped, "workspace_scope is required")
            if not streams:
                return method(request)
            async with contextlib.aclosing(method(request)) as replies:
                async for reply in replies:
                    await context.write(reply)
        except RefusalError as refusal:
            await context.abort(refusal.code, str(refusal))
        return None

    return call
