# From the repository's root:
#   docker build -f configs/deploy/Dockerfile -t vllm-ladder .                      vLLM's image, with our entry point
#   docker build -f configs/deploy/Dockerfile --target init -t vllm-ladder-init .   for an init container
#   docker build -f configs/deploy/Dockerfile --target file -o configs/deploy .     the file alone, to mount
ARG VLLM_IMAGE=vllm/vllm-openai:v0.35.0

# Debian 11 has an older glibc than any of vLLM's images.
FROM rust:1-bullseye AS build
COPY . /source
RUN cargo install --locked --path /source --root /installed

FROM scratch AS file
COPY --from=build /installed/bin/vllm-ladder /

FROM gcr.io/distroless/cc-debian12 AS init
COPY --from=build /installed/bin/vllm-ladder /usr/local/bin/
ENTRYPOINT ["/usr/local/bin/vllm-ladder"]

FROM ${VLLM_IMAGE}
COPY --from=build /installed/bin/vllm-ladder /usr/local/bin/
ENV VLLM_LADDER_STATE_DIR=/var/lib/vllm-ladder
ENTRYPOINT ["vllm-ladder", "serve"]
