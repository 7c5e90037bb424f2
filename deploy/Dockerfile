# Build it from the repository's root: docker build --file deploy/Dockerfile --tag batchlens .
FROM python:3.11-slim
RUN --mount=type=bind,target=/source,rw \
    pip install --no-cache-dir --constraint /source/constraints.txt '/source/light[grpc]'
USER 10001
WORKDIR /tmp
ENTRYPOINT ["bench"]
