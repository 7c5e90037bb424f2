"""Started by the front, with its end of a socket pair as standard input and the `Launch` as its argument."""

import gc
import os
import socket
import sys

import msgspec

from targets.engine.loop import Engine
from targets.engine.messages import Ready, Refused, encode
from targets.models.loading import load_model
from targets.scheduling.scheduler import Scheduler
from targets.settings import InputError, Launch


def main() -> None:
    launch = msgspec.json.decode(sys.argv[1], type=Launch)
    if launch.engine_cpus:
        os.sched_setaffinity(0, launch.engine_cpus)
    front = socket.socket(fileno=0)
    deployment, common = launch.deployment, launch.deployment.common
    try:
        model = load_model(deployment)
    except InputError as error:
        front.sendall(encode(Refused(str(error))))
        return
    scheduler = Scheduler(
        deployment.new_policy(), model.traits, common.block_size, common.max_queue_size, common.queue_timeout_ms
    )
    gc.freeze()  # or a full collection would walk all of torch in the middle of some step
    front.sendall(encode(Ready(model.traits)))
    Engine(front, scheduler, model).run_forever()


main()
