name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

env:
  # The oldest macOS that ONNX Runtime's wheels support. Without it, llama.cpp would need the runner's own version.
  MACOSX_DEPLOYMENT_TARGET: "14.0"

defaults:
  run:
    shell: bash

jobs:
  bundle:
    name: ${{ matrix.platform }}
    runs-on: ${{ matrix.runner }}
    container:
      image: ${{ matrix.image }}
      volumes:
        - /usr/local/lib/android:/unused/android
        - /usr/share/dotnet:/unused/dotnet
        - /usr/local/.ghcup:/unused/haskell
    timeout-minutes: 360
    strategy:
      fail-fast: false
      matrix:
        # Build on old systems, because a bundle may need a C library as new as the one it was built with.
        # Rocky's GCC 13 statically links the parts of libstdc++ that are newer than the system's.
        include:
          - platform: linux-x86_64
            runner: ubuntu-24.04
            image: rockylinux:9
          - platform: linux-x86_64-cuda12
            runner: ubuntu-24.04
            image: nvidia/cuda:12.8.1-devel-rockylinux9
          - platform: linux-x86_64-cuda13
            runner: ubuntu-24.04
            image: nvidia/cuda:13.0.1-devel-rockylinux9
          # llama.cpp's SME variants need GCC 14.
          - platform: linux-aarch64
            runner: ubuntu-24.04-arm
            image: ubuntu:24.04
          - platform: darwin-arm64
            runner: macos-15
    steps:
      # A runner promises only 14 GB, and a CUDA image with its build takes more.
      - name: Free disk space by deleting the runner's unused SDKs
        if: matrix.image
        run: |
          rm -rf /unused/*/*
          df -h .
      - name: Install the build tools on Rocky Linux
        if: contains(matrix.image, 'rockylinux')
        run: |
          dnf install -y -q bzip2 clang-devel cmake findutils gcc-toolset-13-gcc-c++ git make python3.12-pip which
          # ONNX Runtime has no recent wheel for the system's Python 3.9.
          ln -s /usr/bin/python3.12 /usr/local/bin/python3
          echo /opt/rh/gcc-toolset-13/root/usr/bin >>"$GITHUB_PATH"
      - name: Install the build tools on Ubuntu
        if: startsWith(matrix.image, 'ubuntu')
        env:
          DEBIAN_FRONTEND: noninteractive
        run: |
          apt-get update -qq
          apt-get install -y -qq --no-install-recommends \
            bzip2 ca-certificates curl git g++-14 libclang-dev python3-pip python3-venv
          printf 'CC=gcc-14\nCXX=g++-14\n' >>"$GITHUB_ENV"
      - uses: actions/setup-python@v6
        if: runner.os == 'macOS'
        with:
          python-version: "3.12"
      - uses: mamba-org/setup-micromamba@v2
        if: runner.os == 'Linux'
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: dtolnay/rust-toolchain@1.95.0
      - name: Check that the tag matches the crate's version
        run: |
          version=$(cargo pkgid | sed 's/.*[#@]//')
          [ "$GITHUB_REF_NAME" = "v$version" ] || { echo "The tag is $GITHUB_REF_NAME, but the crate is $version." >&2; exit 1; }
      - name: Build the bundle
        id: bundle
        env:
          PLATFORM: ${{ matrix.platform }}
        run: |
          scripts/bundle
          # No wheel is built from a CUDA bundle, and the check below unpacks another copy of it.
          [[ $PLATFORM != *cuda* ]] || rm -rf target
          # Use the expected file name, so that a CUDA job that found no nvcc fails here.
          archive=dist/driftgate-${GITHUB_REF_NAME#v}-$PLATFORM.tar.gz
          sha256=$(cut -d ' ' -f 1 "$archive.sha256")
          printf 'archive=%s\nsha256=%s\n' "$archive" "$sha256" >>"$GITHUB_OUTPUT"
      - name: Check the example packages on the CPU, since these runners have no NVIDIA GPU
        uses: ./
        with:
          bundle: ${{ steps.bundle.outputs.archive }}
          sha256: ${{ steps.bundle.outputs.sha256 }}
          package: packages
      - name: Build the wheel, and check the example packages with it
        if: "!contains(matrix.platform, 'cuda')"
        run: |
          wheel=$(scripts/wheel)
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install --quiet "${wheel}[cpu]"
          "$RUNNER_TEMP/venv/bin/driftgate" check packages
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.platform }}
          path: |
            dist/*.tar.gz*
            dist/*.whl
          compression-level: 0
          if-no-files-found: error

  starts:
    name: The x86-64 bundles start on ${{ matrix.image }}
    needs: bundle
    runs-on: ubuntu-24.04
    container: ${{ matrix.image }}
    timeout-minutes: 30
    strategy:
      matrix:
        image: ["debian:12", "rockylinux:9"]
    steps:
      - uses: actions/download-artifact@v5
        with:
          pattern: linux-x86_64*
          merge-multiple: true
      - name: Run doctor from each bundle
        run: |
          for archive in ./*.tar.gz; do
            tar -xzf "$archive"
            "${archive%.tar.gz}/driftgate" doctor --device cpu
          done

  publish:
    needs: starts
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          merge-multiple: true
      - name: Attach the archives, their checksums and the wheels to the release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum --check ./*.sha256
          if gh release view "$GITHUB_REF_NAME" >/dev/null 2>&1; then
            gh release upload "$GITHUB_REF_NAME" --clobber ./*.tar.gz ./*.sha256 ./*.whl
          else
            gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes ./*.tar.gz ./*.sha256 ./*.whl
          fi

  wheels:
    name: Publish the wheels by trusted publishing
    needs: publish
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    environment: pypi
    permissions:
      id-token: write
    steps:
      # The CUDA bundles have no wheel.
      - uses: actions/download-artifact@v5
        with:
          pattern: "*64"
          path: dist
          merge-multiple: true
      - run: rm dist/*.tar.gz*
      - uses: pypa/gh-action-pypi-publish@release/v1
