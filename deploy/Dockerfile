# Build it from the repository's root: docker build --file deploy/Dockerfile --tag batchlens .
# hdrhistogram has no wheel for Linux on Arm, so the packages are installed in an image that has a compiler.
FROM python:3.11 AS build
RUN --mount=type=bind,target=/source,rw \
    grep --invert-match pyarrow /source/constraints.txt > /source/light/constraints.txt && \
    python -m venv /opt/batchlens && \
    /opt/batchlens/bin/pip install --no-cache-dir --no-compile --constraint /source/light/constraints.txt '/source/light[grpc]'

FROM python:3.11-slim
COPY --from=build /opt/batchlens /opt/batchlens
ENV PATH=/opt/batchlens/bin:$PATH
# The user below cannot write bytecode, so compile the modules that every run imports.
RUN python -c 'import harness.cli.execute, harness.cli.main' && python -c 'import locust, harness.generator.worker'
USER 10001
WORKDIR /tmp
ENTRYPOINT ["bench"]
