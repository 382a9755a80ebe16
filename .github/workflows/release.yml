name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  bundle:
    name: ${{ matrix.platform }}
    runs-on: ${{ matrix.runner }}
    container: ${{ matrix.image }}
    timeout-minutes: 360
    strategy:
      fail-fast: false
      matrix:
        # Old systems, since a bundle may need a C library as new as its builder's.
        include:
          - platform: linux-x86_64
            runner: ubuntu-24.04
            image: debian:12
            compiler: 12
          - platform: linux-x86_64-cuda12
            runner: ubuntu-24.04
            image: nvidia/cuda:12.8.1-devel-ubuntu22.04
            compiler: 12
          # With Ubuntu 22.04's Python, pip would pick an ONNX Runtime for CUDA 12.
          - platform: linux-x86_64-cuda13
            runner: ubuntu-24.04
            image: nvidia/cuda:13.0.1-devel-ubuntu24.04
            compiler: 13
          # llama.cpp's SME variants need GCC 14.
          - platform: linux-aarch64
            runner: ubuntu-24.04-arm
            image: ubuntu:24.04
            compiler: 14
          - platform: darwin-arm64
            runner: macos-15
    steps:
      - name: Install the build tools
        if: runner.os == 'Linux'
        env:
          DEBIAN_FRONTEND: noninteractive
          GCC_VERSION: ${{ matrix.compiler }}
        run: |
          apt-get update -qq
          apt-get install -y -qq --no-install-recommends \
            ca-certificates curl git "g++-$GCC_VERSION" libclang-dev python3-pip python3-venv
          printf 'CC=gcc-%s\nCXX=g++-%s\n' "$GCC_VERSION" "$GCC_VERSION" >>"$GITHUB_ENV"
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: dtolnay/rust-toolchain@1.95.0
      - name: Require the tag to be the crate's version
        run: |
          version=$(cargo pkgid | sed 's/.*[#@]//')
          [ "$GITHUB_REF_NAME" = "v$version" ] || { echo "The tag is $GITHUB_REF_NAME, but the crate is $version." >&2; exit 1; }
      - name: Make the bundle
        id: bundle
        env:
          PLATFORM: ${{ matrix.platform }}
        run: |
          scripts/bundle
          # By its expected name, so that a CUDA job that found no nvcc fails here.
          archive=dist/driftgate-${GITHUB_REF_NAME#v}-$PLATFORM.tar.gz
          sha256=$(cut -d ' ' -f 1 "$archive.sha256")
          printf 'archive=%s\nsha256=%s\n' "$archive" "$sha256" >>"$GITHUB_OUTPUT"
      - name: Check the example packages on the CPU, since these runners have no CUDA card
        uses: ./
        with:
          bundle: ${{ steps.bundle.outputs.archive }}
          sha256: ${{ steps.bundle.outputs.sha256 }}
          package: packages
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.platform }}
          path: dist/*.tar.gz*
          compression-level: 0
          if-no-files-found: error

  publish:
    needs: bundle
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          merge-multiple: true
      - name: Attach the archives and their checksums to the release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum --check ./*.sha256
          if gh release view "$GITHUB_REF_NAME" >/dev/null 2>&1; then
            gh release upload "$GITHUB_REF_NAME" --clobber ./*.tar.gz ./*.sha256
          else
            gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes ./*.tar.gz ./*.sha256
          fi
