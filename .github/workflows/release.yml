# A tag such as v0.2.0 publishes the wheels, the bare programs and the images, for x86-64 and Arm.
name: Release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+"]

permissions: {}

defaults:
  run:
    # Naming the shell turns on pipefail.
    shell: bash

jobs:
  check:
    runs-on: ubuntu-24.04
    permissions:
      contents: read
    outputs:
      version: ${{ steps.names.outputs.version }}
      commit: ${{ steps.names.outputs.commit }}
      image: ${{ steps.names.outputs.image }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - name: Match the tag to the version
        id: names
        run: |
          version=$(cargo metadata --no-deps --format-version 1 | jq -r '.packages[] | select(.name == "vllm-ladder").version')
          if [[ $GITHUB_REF_NAME != "v$version" ]]; then
            echo "::error::The tag is $GITHUB_REF_NAME, but Cargo.toml has version $version."
            exit 1
          fi
          {
            echo "version=$version"
            echo "commit=$(git rev-parse --short=9 HEAD)"
            echo "image=ghcr.io/${GITHUB_REPOSITORY,,}"
          } >>"$GITHUB_OUTPUT"
      - run: cargo test --locked

  # Each processor has a runner of its own, so that what is published has been run.
  wheels:
    needs: check
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    permissions:
      contents: read
    env:
      VERSION: ${{ needs.check.outputs.version }}
      VLLM_LADDER_COMMIT: ${{ needs.check.outputs.commit }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: scripts/build-wheel.sh
      - name: Run the wheel and the bare program
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install --no-index dist/*.whl
          tar -xzf dist/*.tar.gz -C "$RUNNER_TEMP"
          for folder in "$RUNNER_TEMP/venv/bin" "$RUNNER_TEMP"; do
            "$folder/vllm-ladder" --version | grep -Fx "vllm-ladder $VERSION ($VLLM_LADDER_COMMIT)"
          done
      - uses: actions/upload-artifact@v6
        with:
          name: dist-${{ runner.arch }}
          path: dist
          if-no-files-found: error

  images:
    needs: [check, wheels]
    strategy:
      matrix:
        include:
          - { runner: ubuntu-24.04, arch: amd64 }
          - { runner: ubuntu-24.04-arm, arch: arm64 }
    runs-on: ${{ matrix.runner }}
    permissions:
      contents: read
      packages: write
    env:
      ARCH: ${{ matrix.arch }}
      IMAGE: ${{ needs.check.outputs.image }}
      VERSION: ${{ needs.check.outputs.version }}
      VLLM_LADDER_COMMIT: ${{ needs.check.outputs.commit }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - name: Log in to the registry
        env:
          TOKEN: ${{ github.token }}
        run: docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
      - name: Build, run and push
        run: |
          # This builder pushes vLLM's layers without unpacking them, for which a runner has too little disk.
          docker buildx create --use --driver docker-container
          build() {
            docker buildx build --file configs/deploy/Dockerfile --build-arg VLLM_LADDER_COMMIT \
              --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" "$@" .
          }
          # Both images hold the same file, so the small one is run.
          build --target init --tag init --load
          docker run --rm init --version | grep -Fx "vllm-ladder $VERSION ($VLLM_LADDER_COMMIT)"
          build --target init --tag "$IMAGE:$VERSION-init-$ARCH" --push
          build --tag "$IMAGE:$VERSION-$ARCH" --push

  # This job alone may write to the repository, and it runs none of the repository's code.
  publish:
    needs: [check, images]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      IMAGE: ${{ needs.check.outputs.image }}
      VERSION: ${{ needs.check.outputs.version }}
    steps:
      - uses: actions/download-artifact@v7
        with:
          pattern: dist-*
          merge-multiple: true
      - name: Give both processors' images one tag
        env:
          TOKEN: ${{ github.token }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          for tag in "$IMAGE:$VERSION" "$IMAGE:$VERSION-init"; do
            docker buildx imagetools create --tag "$tag" "$tag-amd64" "$tag-arm64"
          done
      - name: Create the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          sha256sum -- *.whl *.tar.gz >SHA256SUMS
          changelog=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/blob/$GITHUB_REF_NAME/CHANGELOG.md
          gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --verify-tag --title "$VERSION" \
            --notes "Read the [upgrade notes]($changelog). The images are \`$IMAGE:$VERSION\` and \`$IMAGE:$VERSION-init\`." \
            -- *.whl *.tar.gz SHA256SUMS
