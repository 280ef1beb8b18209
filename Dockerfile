# docker build -t kvferry .
#
# For the CPU alone:
#   docker build -t kvferry --build-arg BUILDER=debian:12 --build-arg BASE=debian:12-slim .
ARG BUILDER=nvidia/cuda:13.0.1-devel-ubuntu24.04
ARG BASE=nvidia/cuda:13.0.1-runtime-ubuntu24.04

FROM ${BUILDER} AS builder
COPY . /src
RUN /src/run package deb

FROM ${BASE}
RUN --mount=from=builder,source=/src/dist,target=/dist \
    apt-get update && apt-get install -y --no-install-recommends ca-certificates /dist/*.deb && \
    rm -rf /var/lib/apt/lists/*
ENTRYPOINT ["kvferry"]
CMD ["--help"]
