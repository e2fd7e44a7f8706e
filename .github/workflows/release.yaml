name: Release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+", "v[0-9]+.[0-9]+.[0-9]+-*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  version:
    runs-on: ubuntu-24.04
    outputs:
      version: ${{ steps.names.outputs.version }}
      registry: ${{ steps.names.outputs.registry }}
    steps:
    - uses: actions/checkout@v4
      with:
        persist-credentials: false
    - name: Check that the tag names the version
      id: names
      run: |
        version=${GITHUB_REF_NAME#v}
        if ! grep -qxF "version = \"$version\"" Cargo.toml ||
          [[ $(grep -cxF -e "version: $version" -e "appVersion: $version" deploy/chart/Chart.yaml) != 2 ]]; then
          echo "::error::Cargo.toml and deploy/chart/Chart.yaml do not both have the version $version"
          exit 1
        fi
        echo "version=$version" >>"$GITHUB_OUTPUT"
        # An image's name has no capitals.
        echo "registry=ghcr.io/${GITHUB_REPOSITORY_OWNER,,}" >>"$GITHUB_OUTPUT"

  images:
    needs: version
    strategy:
      matrix:
        # Each builds on its own kind of machine, as the Rust compiler is slow under emulation.
        include:
        - {architecture: amd64, runner: ubuntu-24.04}
        - {architecture: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    permissions:
      contents: read
      packages: write
    env:
      IMAGE: ${{ needs.version.outputs.registry }}/mountlet
      TAG: ${{ needs.version.outputs.version }}-${{ matrix.architecture }}
    steps:
    - uses: actions/checkout@v4
      with:
        persist-credentials: false
    - name: Build
      run: |
        # The label ties a package to this repository.
        build() {
          docker build --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" \
            --tag "$1:$TAG" --file "$2/Containerfile" "$2"
          echo "$1:$TAG" >>"$RUNNER_TEMP/images"
        }
        build "$IMAGE" .
        docker run --rm "$IMAGE:$TAG" --version
        for folder in mounters/*/; do
          build "$IMAGE-$(basename "$folder")" "$folder"
        done
    - name: Push
      env:
        TOKEN: ${{ github.token }}
      run: |
        docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
        xargs -n1 docker push <"$RUNNER_TEMP/images"

  publish:
    needs: [version, images]
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: read
      packages: write
    env:
      REGISTRY: ${{ needs.version.outputs.registry }}
      VERSION: ${{ needs.version.outputs.version }}
    steps:
    - uses: actions/checkout@v4
      with:
        persist-credentials: false
    - uses: azure/setup-helm@v4
      with:
        version: v4.2.0
    - name: Log in
      env:
        TOKEN: ${{ github.token }}
      run: |
        docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
        helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
    - name: Join the architectures under one tag
      run: |
        join_architectures() {
          docker buildx imagetools create --tag "$1:$VERSION" "$1:$VERSION-amd64" "$1:$VERSION-arm64"
        }
        join_architectures "$REGISTRY/mountlet"
        for folder in mounters/*/; do
          join_architectures "$REGISTRY/mountlet-$(basename "$folder")"
        done
    # The chart comes last, so that it never names an image that is missing.
    - name: Publish the chart
      run: |
        scripts/package-chart "$REGISTRY/mountlet" "$RUNNER_TEMP"
        helm push "$RUNNER_TEMP/mountlet-$VERSION.tgz" "oci://$REGISTRY/charts"
