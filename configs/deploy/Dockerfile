# From the repository's root: docker build -f configs/deploy/Dockerfile -t vllm-ladder .
ARG VLLM_IMAGE=vllm/vllm-openai:v0.35.0

# Debian 11 has an older glibc than any of vLLM's images.
FROM rust:1-bullseye AS build
COPY . /source
RUN cargo install --locked --path /source --root /installed

FROM ${VLLM_IMAGE}
COPY --from=build /installed/bin/vllm-ladder /usr/local/bin/
ENV VLLM_LADDER_STATE_DIR=/var/lib/vllm-ladder
ENTRYPOINT ["vllm-ladder", "serve"]
