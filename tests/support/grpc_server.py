"""A KServe server in threads, built from grpcio and Triton's own generated messages."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import grpc
from tritonclient.grpc import service_pb2 as messages
from tritonclient.grpc import service_pb2_grpc

REPLY = messages.ModelInferResponse(outputs=[{"name": "Y"}], raw_output_contents=[b"1234"])


class Call(NamedTuple):
    request: messages.ModelInferRequest
    metadata: dict
    time_left_s: float


@contextmanager
def grpc_server(inputs=(("X", "FP32", [-1, 4]),), infer=None, stream=None, pem=None, options=()):
    """`infer` and `stream` take a request and its context. With `stream`, the model `m` is decoupled."""
    calls = []

    def note(request, context):
        calls.append(Call(request, dict(context.invocation_metadata()), context.time_remaining()))

    class Service(service_pb2_grpc.GRPCInferenceServiceServicer):
        def ServerLive(self, request, context):
            return messages.ServerLiveResponse(live=True)

        def RepositoryIndex(self, request, context):
            return messages.RepositoryIndexResponse(models=[{"name": "m", "state": "READY"}])

        def ModelMetadata(self, request, context):
            if request.name != "m":
                context.abort(grpc.StatusCode.NOT_FOUND, f"no model called {request.name}, é")
            tensors = [dict(zip(("name", "datatype", "shape"), each, strict=True)) for each in inputs]
            return messages.ModelMetadataResponse(inputs=tensors)

        def ModelConfig(self, request, context):
            optional = [{"name": name, "optional": True} for name in ("stream", "spare", "sampling_parameters")]
            config = {"max_batch_size": 8, "input": optional, "model_transaction_policy": {"decoupled": bool(stream)}}
            return messages.ModelConfigResponse(config=config)

        def ModelInfer(self, request, context):
            note(request, context)
            return (infer and infer(request, context)) or REPLY

        def ModelStreamInfer(self, requests, context):
            for request in requests:
                note(request, context)
                for each in stream(request, context):
                    yield messages.ModelStreamInferResponse(**each)

    server = grpc.server(ThreadPoolExecutor(64), options=[*options, ("grpc.max_receive_message_length", -1)])
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(Service(), server)
    if pem:
        port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(pem.read_bytes(),) * 2]))
    else:
        port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"{'grpcs' if pem else 'grpc'}://127.0.0.1:{port}", calls
    finally:
        server.stop(0).wait()
