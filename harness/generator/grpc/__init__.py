"""The gRPC transport. It needs the `grpc` extra, and so is imported only for a gRPC target."""
