# A server or a worker. Build it from the repository's root:
#   docker build -f deploy/Dockerfile -t stoker .
# Use a base as old as your clients' systems, since artifacts need its C and C++ runtimes.
FROM python:3.11-slim-bookworm
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
# It must be the very build of torch that your clients have. pip's usual index has the CUDA build,
# of several GB. For clients with a build such as 2.13.0+cpu, give the index that they got it from:
#   --build-arg TORCH_INDEX=URL
ARG TORCH=torch==2.13.0
ARG TORCH_INDEX=
RUN pip install --no-cache-dir ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} "$TORCH"
COPY pyproject.toml README.md LICENSE /source/
COPY src /source/src
RUN pip install --no-cache-dir "/source[cluster]" \
    && useradd --system --create-home --uid 7311 stoker \
    && install -d -o stoker /data
USER stoker
ENV STOKER_HOME=/data
EXPOSE 7311
ENTRYPOINT ["stoker"]
CMD ["serve", "--host", "0.0.0.0"]
