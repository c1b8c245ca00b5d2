"""The floor for a deployed round: gRPC with mutual TLS moves the bytes down and up, and no more."""

import asyncio
import time

import grpc

CHUNK = 1 << 20


def chunks(size):
    whole = bytes(CHUNK)
    return [whole[: size - start] for start in range(0, size, CHUNK)]


def coordinator(port, keys, sites, size, rounds, results):
    async def connect(_, context):
        for _ in range(rounds):
            await barrier.wait()
            for chunk in payload:
                await context.write(chunk)
            for _ in payload:
                await context.read()
            await barrier.wait()

    async def main():
        handler = {"Connect": grpc.stream_stream_rpc_method_handler(connect)}
        server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("bare", handler)])
        tls = grpc.ssl_server_credentials([keys["server"]], keys["authority"], True)
        server.add_secure_port(f"127.0.0.1:{port}", tls)
        await server.start()
        seconds = []
        for _ in range(rounds):
            await barrier.wait()
            started = time.perf_counter()
            await barrier.wait()
            seconds.append(time.perf_counter() - started)
        await server.stop(1)
        results.put(seconds)

    barrier, payload = asyncio.Barrier(sites + 1), chunks(size)
    asyncio.run(main())


def site(port, keys, size, rounds):
    async def main():
        tls = grpc.ssl_channel_credentials(keys["authority"], *keys["client"])
        async with grpc.aio.secure_channel(f"127.0.0.1:{port}", tls) as channel:
            call = channel.stream_stream("/bare/Connect")(wait_for_ready=True)
            for _ in range(rounds):
                for _ in payload:
                    await call.read()
                for chunk in payload:
                    await call.write(chunk)
            await call.read()

    payload = chunks(size)
    asyncio.run(main())
