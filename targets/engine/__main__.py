"""The entry point of an engine process.

The front end starts it with one end of a socket pair as standard input. Its arguments are the `Launch` as JSON, and a
worker number.
"""

import gc
import os
import select
import socket
import sys
import threading

import msgspec

from targets.engine.loop import Engine
from targets.engine.messages import LoadFailed, Ready, encode
from targets.models.loading import load_model
from targets.settings import InputError, Launch


def _exit_if_front_end_closes(front_end: socket.socket, loaded: threading.Event) -> None:
    """Exit if the front end goes away while the models are loading, which can take minutes.

    The front end sends nothing until they have loaded, so a readable socket means that it has closed.
    """
    while not loaded.wait(0.5):
        if select.select([front_end], [], [], 0)[0] and not loaded.is_set():
            os._exit(0)


def main() -> None:
    launch = msgspec.json.decode(sys.argv[1], type=Launch)
    worker = int(sys.argv[2])
    setup = launch.setup
    front_end = socket.socket(fileno=0)
    if cpus := launch.engine_cpus:
        os.sched_setaffinity(0, cpus[worker % len(cpus) :: len(setup.workers)])
    loaded = threading.Event()
    threading.Thread(target=_exit_if_front_end_closes, args=(front_end, loaded), daemon=True).start()
    models_on_gpus = max(1, sum(each.common.device != "cpu" for each in setup.models.values()))
    try:
        models = {name: load_model(setup.models[name], models_on_gpus) for name in setup.workers[worker]}
    except InputError as error:
        front_end.sendall(encode(LoadFailed(str(error))))
        return
    loaded.set()
    schedulers = {name: setup.models[name].new_scheduler(model.traits) for name, model in models.items()}
    gc.freeze()  # Otherwise a full garbage collection would scan all of torch's objects in the middle of a step.
    front_end.sendall(encode(Ready({name: model.traits for name, model in models.items()})))
    Engine(front_end, worker, models, schedulers, shared_queue=setup.queues == "shared").run_forever()


main()
