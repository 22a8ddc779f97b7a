"""A grpcio server in the test's own loop. Its messages are plain bytes, so it needs no schema."""

import asyncio

import grpc

from tests.support.ports import free_port


class GrpcApp:
    """`waiting` and `cancelled` count the calls of Wait, which never answers."""

    def __init__(self):
        self.port = free_port()
        self.waiting = self.cancelled = 0
        self.time_remaining = None
        self._server = None

    async def start(self):
        methods = {
            "Echo": grpc.unary_unary_rpc_method_handler(self._echo),
            "Fail": grpc.unary_unary_rpc_method_handler(self._fail),
            "Wait": grpc.unary_unary_rpc_method_handler(self._wait),
            "Join": grpc.stream_unary_rpc_method_handler(self._join),
            "Split": grpc.unary_stream_rpc_method_handler(self._split),
            "Chat": grpc.stream_stream_rpc_method_handler(self._chat),
        }
        handlers = [grpc.method_handlers_generic_handler("test.App", methods)]
        self._server = grpc.aio.server(handlers=handlers, options=_OPTIONS)
        self._server.add_insecure_port(f"127.0.0.1:{self.port}")
        await self._server.start()
        return self

    async def stop(self, grace=None):
        if self._server is not None:
            await self._server.stop(grace)

    async def _echo(self, request, context):
        metadata = [pair for pair in context.invocation_metadata() if pair[0].startswith("my-")]
        await context.send_initial_metadata(metadata)
        context.set_trailing_metadata(metadata)
        return request

    async def _fail(self, request, context):
        await context.abort(grpc.StatusCode.NOT_FOUND, request.decode(), (("my-hint", "look"),))

    async def _wait(self, request, context):
        self.waiting += 1
        self.time_remaining = context.time_remaining()
        try:
            await asyncio.Event().wait()
        finally:
            self.cancelled += 1

    async def _join(self, requests, context):
        return b" ".join([request async for request in requests])

    async def _split(self, request, context):
        for word in request.split():
            if word == b"fail":
                await context.abort(grpc.StatusCode.DATA_LOSS, "as asked")
            yield word

    async def _chat(self, requests, context):
        async for request in requests:
            if request == b"bye":
                return
            yield request


class GrpcCaller:
    """grpcio's own retries are off, so that they cannot hide a fault."""

    def __init__(self, port):
        options = (*_OPTIONS, ("grpc.enable_retries", 0), ("grpc.enable_http_proxy", 0))
        self.channel = channel = grpc.aio.insecure_channel(f"127.0.0.1:{port}", options)
        self.echo = channel.unary_unary("/test.App/Echo")
        self.fail = channel.unary_unary("/test.App/Fail")
        self.wait = channel.unary_unary("/test.App/Wait")
        self.join = channel.stream_unary("/test.App/Join")
        self.split = channel.unary_stream("/test.App/Split")
        self.chat = channel.stream_stream("/test.App/Chat")

    async def __aenter__(self):
        return self

    async def __aexit__(self, *error):
        await self.channel.close()


_OPTIONS = (("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1))
