"""A stand-in for TF Serving's gRPC API, built from its official messages. TensorFlow decodes each request's tensors.

It prints a line of JSON for each request.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import tensorflow as tf
from tensorflow_serving.apis import get_model_metadata_pb2, predict_pb2, prediction_service_pb2_grpc

TYPES = "float16 bfloat16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64 bool string"


class Service(prediction_service_pb2_grpc.PredictionServiceServicer):
    def GetModelMetadata(self, request, context):
        assert request.metadata_field == ["signature_def"]
        signatures, reply = get_model_metadata_pb2.SignatureDefMap(), get_model_metadata_pb2.GetModelMetadataResponse()
        for name in TYPES.split():
            tensor = signatures.signature_def["serving_default"].inputs[name]
            tensor.dtype = tf.as_dtype(name).as_datatype_enum
            tensor.tensor_shape.CopyFrom(tf.TensorShape([None, 3]).as_proto())
        reply.metadata["signature_def"].Pack(signatures)
        return reply

    def Predict(self, request, context):
        inputs = {
            name: [
                tf.as_dtype(each.dtype).name,
                tf.io.parse_tensor(each.SerializeToString(), each.dtype).shape.as_list(),
            ]
            for name, each in request.inputs.items()
        }
        spec = request.model_spec
        print(json.dumps([spec.name, spec.version.value, spec.signature_name, inputs]), flush=True)
        return predict_pb2.PredictResponse(outputs={"y": tf.make_tensor_proto([1.0])})


server = grpc.server(ThreadPoolExecutor(1))
prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(Service(), server)
server.add_insecure_port(f"127.0.0.1:{sys.argv[1]}")
server.start()
server.wait_for_termination()
