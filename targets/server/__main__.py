"""The server process, started by `Launch.command()`. Prints its URL on standard output once it is ready."""

import asyncio
import gc
import os
import signal
import socket
import sys

import msgspec
import uvicorn
import uvloop

from targets.server.engine_link import EngineDied, EngineLink
from targets.server.log_buffer import LogBuffer
from targets.server.routes import Routes
from targets.settings import InputError, Launch

BACKLOG = 4096


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        cause = str(error.strerror).split(" (")[0]
        raise InputError(f"cannot listen on {host} port {port}: {cause}; choose another --port or --host") from None


async def serve(launch: Launch) -> None:
    listener = listen(launch.host, launch.port)  # first, so that a port in use is known before a model loads
    log = LogBuffer()
    engine = EngineLink(log)

    def leave(exit_code: int) -> None:
        # At once: a graceful shutdown would wait for the whole queue of an overloaded server.
        engine.stop()
        os._exit(exit_code)

    loop = asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, leave, 128 + number)
    if launch.exit_with_stdin:
        loop.add_reader(0, leave, 0)

    try:
        await engine.start(launch)
        if launch.front_cpus:
            os.sched_setaffinity(0, launch.front_cpus)
        app = Routes(launch.deployment.common.model, engine, log).app()
        config = uvicorn.Config(
            app, http="httptools", lifespan="off", log_level="warning", proxy_headers=False, backlog=BACKLOG
        )
        config.load()
        gc.freeze()
        host, port = listener.getsockname()[:2]
        serving = asyncio.create_task(uvicorn.Server(config).serve([listener]))
        print(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}", flush=True)
        await asyncio.wait([serving, asyncio.create_task(engine.died.wait())], return_when=asyncio.FIRST_COMPLETED)
        raise EngineDied("the engine process ended")
    finally:
        engine.stop()


def main() -> int:
    try:
        uvloop.run(serve(msgspec.json.decode(sys.argv[1], type=Launch)))
    except (InputError, EngineDied) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 4
    return 0


sys.exit(main())
