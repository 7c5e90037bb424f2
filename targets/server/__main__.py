"""The server process, which `Launch.command()` starts. It prints its URL on standard output when it is ready."""

import asyncio
import gc
import os
import resource
import signal
import socket
import sys
import threading
from contextlib import suppress
from typing import NoReturn

import msgspec
import uvicorn
import uvloop

from targets.batch_log import Record
from targets.models.loading import load_tokenizer
from targets.server.engine_client import EngineClient, EngineDied
from targets.server.log_buffer import LogBuffer
from targets.server.metrics import Metrics
from targets.server.protocol import BoundedProtocol, close_slow_connections
from targets.server.replies import ServedModel
from targets.server.routes import Routes
from targets.settings import InputError, Launch

BACKLOG = 4096
OBJECTS_BETWEEN_COLLECTIONS = 20_000
"""With Python's default of 700, the garbage collector keeps scanning the requests in flight."""
ACCEPTS_PER_LOOP_ITERATION = 16
"""How many duplicates of the listening socket the server accepts on.

libuv accepts one connection per socket in each iteration of the event loop. A busy loop iterates slowly, so with a
single socket a burst of connections would be delayed or reset.
"""


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        cause = str(error.strerror).split(" (")[0]
        raise InputError(f"cannot listen on {host} port {port}: {cause}; choose another --port or --host") from None


async def start_models(launch: Launch, engines: list[EngineClient]) -> list[ServedModel]:
    for engine in engines:
        await engine.start(launch)
    models = []
    for engine in engines:
        ready = await engine.ready
        if isinstance(ready, Exception):
            raise ready
        for name, traits in ready.items():
            common = launch.setup.models[name].common
            kv_tokens = traits.kv_blocks * common.block_size or None
            models.append(ServedModel(name, common.model, traits, kv_tokens, load_tokenizer(common.model), engine))
    return models


async def serve(launch: Launch) -> None:
    # Bind first, so that a port in use is reported before any model is loaded.
    listener = listen(launch.host, launch.port)
    log = LogBuffer()
    metrics = Metrics()
    died = asyncio.Event()

    def record(entry: Record) -> None:
        log.append(entry)
        metrics.count(entry)

    engines = [EngineClient(worker, record, died) for worker in range(len(launch.setup.workers))]

    def exit_now(exit_code: int) -> NoReturn:
        # Exit immediately, because a graceful shutdown would wait for the whole queue of an overloaded server.
        for engine in engines:
            engine.stop()
        os._exit(exit_code)

    loop = asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, exit_now, 128 + number)
    if launch.exit_with_stdin:
        # Watch standard input from a thread, because loading a tokenizer blocks the event loop for seconds.
        threading.Thread(target=lambda: os.read(0, 1) or exit_now(0), daemon=True).start()

    try:
        models = await start_models(launch, engines)
        if launch.front_cpus:
            os.sched_setaffinity(0, launch.front_cpus)
        app = Routes(models, log, metrics).app()
        config = uvicorn.Config(
            app,
            http=BoundedProtocol,
            ws="none",
            lifespan="off",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            backlog=BACKLOG,
        )
        config.load()
        gc.freeze()
        gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
        host, port = listener.getsockname()[:2]
        async with asyncio.TaskGroup() as tasks:
            server = uvicorn.Server(config)
            tasks.create_task(server.serve([listener.dup() for _ in range(ACCEPTS_PER_LOOP_ITERATION)]))
            tasks.create_task(close_slow_connections(server.server_state))
            for engine in engines:
                tasks.create_task(engine.watch_heartbeat())
            if gpus := {model.traits.gpu_uuid: model.traits.device for model in models if model.traits.gpu_uuid}:
                from targets.server.gpu import sample_gpus  # The light install lacks its library.

                tasks.create_task(sample_gpus(gpus, record))
            print(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}", flush=True)
            await died.wait()
            print("error: the engine process ended", file=sys.stderr, flush=True)
            exit_now(4)
    finally:
        for engine in engines:
            engine.stop()


def raise_open_file_limit() -> None:
    """Raise the limit on open files. Each queued request holds a socket, and the default is far below
    `max_queue_size`."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS reports an unlimited hard limit, but rejects it as a soft limit.
    for limit in (hard_limit, max(soft_limit, 10_240)):
        with suppress(ValueError, OSError):
            return resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard_limit))
    return None


def main() -> int:
    raise_open_file_limit()
    try:
        uvloop.run(serve(msgspec.json.decode(sys.argv[1], type=Launch)))
    except (InputError, EngineDied) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 4
    return 0


sys.exit(main())
