# Build it from the repository's root: docker build --file deploy/Dockerfile --tag batchlens .
FROM python:3.11-slim
RUN --mount=type=bind,target=/source,rw \
    grep --invert-match pyarrow /source/constraints.txt > /source/light/constraints.txt && \
    pip install --no-cache-dir --no-compile --constraint /source/light/constraints.txt '/source/light[grpc]'
# The user below cannot write bytecode, so compile the modules that every run imports.
RUN python -c 'import harness.cli.execute, harness.cli.main' && python -c 'import locust, harness.generator.worker'
USER 10001
WORKDIR /tmp
ENTRYPOINT ["bench"]
