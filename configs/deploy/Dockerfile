# From the repository's root:
#   docker build -f configs/deploy/Dockerfile -t vllm-ladder .                      vLLM's image, with our entry point
#   docker build -f configs/deploy/Dockerfile --target linked -t vllm-ladder .      the same, with its own entry point
#   docker build -f configs/deploy/Dockerfile --target init -t vllm-ladder-init .   for an init container
#   docker build -f configs/deploy/Dockerfile --target file -o configs/deploy .     the file alone, to mount
ARG VLLM_IMAGE=vllm/vllm-openai:v0.36.0

# Debian 11 has an older glibc than any of vLLM's images.
FROM rust:1-bullseye AS build
# The context has no .git. For `--version` to name the commit, add
#   --build-arg VLLM_LADDER_COMMIT=$(git rev-parse --short=9 HEAD)
ARG VLLM_LADDER_COMMIT
COPY . /source
RUN cargo install --locked --path /source --root /installed && /installed/bin/vllm-ladder install /opt/vllm-ladder

FROM scratch AS file
COPY --from=build /installed/bin/vllm-ladder /

FROM gcr.io/distroless/cc-debian12 AS init
COPY --from=build /installed/bin/vllm-ladder /usr/local/bin/
# A pod with `runAsNonRoot` accepts only a user that is a number.
USER 65532
ENTRYPOINT ["/usr/local/bin/vllm-ladder"]

# vLLM's non-root image needs the script that is its entry point. Here our options are given as variables.
FROM ${VLLM_IMAGE} AS linked
COPY --from=build /opt/vllm-ladder /opt/vllm-ladder
ENV PATH=/opt/vllm-ladder:$PATH

# Mount /root/.cache, or the folders that HF_HOME and VLLM_CACHE_ROOT name, to keep the model and what vLLM compiles.
# The records go there too, unless VLLM_LADDER_STATE_DIR names a folder.
FROM ${VLLM_IMAGE}
# With --link, the image can be pushed without unpacking vLLM's layers.
COPY --link --from=build /installed/bin/vllm-ladder /usr/local/bin/
ENTRYPOINT ["vllm-ladder", "serve"]
