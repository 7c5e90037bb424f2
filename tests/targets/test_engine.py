import socket
import threading

import msgspec
import torch

from targets.engine.loop import Engine
from targets.engine.messages import Heartbeat, JobsFailed, MessageReader, Submit, ToFrontEnd, encode
from targets.models.llama import Llama
from targets.models.loading import load_model
from tests.support.virtual_clock import deployment_of, new_scheduler


def replies_to_three_requests(model):
    """Return the engine's messages for prompts of 1, 2 and 1 tokens, each of which runs in its own step."""
    front_end, engine_socket = socket.socketpair()
    front_end.settimeout(30)
    front_end.sendall(
        b"".join(encode(Submit("m", key, "", 0, [1] * size, 1, False)) for key, size in enumerate((1, 2, 1)))
    )
    engine = Engine(
        engine_socket, 0, {"m": model}, {"m": new_scheduler("none", traits=model.traits)}, shared_queue=False
    )
    threading.Thread(target=engine.run_forever, daemon=True).start()
    reader, messages = MessageReader(msgspec.json.Decoder(ToFrontEnd)), []
    while len(messages) < 3:
        messages += [each for each in reader.feed(front_end.recv(65_536)) if not isinstance(each, Heartbeat)]
    front_end.detach()  # Leave the socket open, because the engine exits the whole process when it closes.
    return messages


def test_a_step_that_runs_out_of_memory_fails_only_its_own_requests():
    model = load_model(deployment_of("none:model=synthetic"))
    run = model.run
    model.run = lambda rows: bytearray(2**60) if rows[0].tokens > 1 else run(rows)
    first, failed, last = replies_to_three_requests(model)
    assert first.outputs[0].key == 0
    assert last.outputs[0].key == 2
    assert isinstance(failed, JobsFailed)
    [failure] = failed.failures
    assert failure.key == 1
    assert "MemoryError" in failure.message


def test_a_step_that_runs_out_of_device_memory_is_shed(monkeypatch):
    model, logits = load_model(deployment_of("none")), Llama.logits

    def with_room_for_one_token(llama, token_ids, *others):
        if len(token_ids) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity")
        return logits(llama, token_ids, *others)

    monkeypatch.setattr(Llama, "logits", with_room_for_one_token)
    first, failed, last = replies_to_three_requests(model)
    [failure] = failed.failures
    assert failure.cause == "out_of_memory"
    assert failure.message.endswith("CUDA out of memory. Tried to allocate 2.00 GiB")
    assert last.outputs[0].tokens == first.outputs[0].tokens
