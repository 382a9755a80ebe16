# shellcheck shell=bash
# Shared by the scripts: sourcing this moves to the repository's root.

cd "$(dirname "${BASH_SOURCE[0]}")/../.." || exit
TARGET=${CARGO_TARGET_DIR:-$PWD/target}
# shellcheck disable=SC2034  # Where `need_python tools` installs, and where the Rust tests look.
TOOLS=$TARGET/tools
# For `python -m devtools...`: the package is never installed, so that it runs on a host with no network.
export PYTHONPATH=$PWD/scripts${PYTHONPATH:+:$PYTHONPATH}

# need COMMAND:DEBIAN_PACKAGE...   installs the packages whose commands are missing
need() {
  local missing=() pair sudo=()
  for pair in "$@"; do
    command -v "${pair%%:*}" >/dev/null || missing+=("${pair#*:}")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  if ! command -v apt-get >/dev/null; then
    echo "Install these, then run this again: ${missing[*]}" >&2
    return 1
  fi
  [ "$(id -u)" = 0 ] || sudo=(sudo)
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
}

need_build_tools() {
  command -v cargo >/dev/null || { echo "Install Rust 1.95 or later (https://rustup.rs), then run this again." >&2; return 1; }
  need cmake:cmake clang:clang clang:libclang-dev c++:g++ make:make python3:python3
  python3 -c 'import ensurepip, pip' 2>/dev/null || need python3-venv:python3-venv python3-pip:python3-pip
}

# need_python GROUP   installs that group of the requirements into $TARGET/GROUP, unless that has been done
need_python() {
  local requirements=scripts/devtools/pyproject.toml folder=$TARGET/$1
  cmp -s "$requirements" "$folder/installed.toml" && return
  [ -d "$folder/conda-meta" ] || python3 -m venv "$folder"
  "$folder/bin/python" -m pip install --quiet 'pip>=25.1' >&2
  "$folder/bin/python" -m pip install --quiet --group "$requirements:$1" >&2
  cp "$requirements" "$folder/installed.toml"
}

# use_python GROUP   sets PYTHON to one with that group, unless the caller has named a Python that will do
use_python() {
  [ -z "${PYTHON:-}" ] || return 0
  need_python "$1"
  export PYTHON=$TARGET/$1/bin/python
}

# conda_packages FOLDER PACKAGE...   installs them there, unless that has been done
conda_packages() {
  local folder=$1
  shift
  [ "$(cat "$folder/packages.txt" 2>/dev/null)" != "$*" ] || return 0
  if ! command -v micromamba >/dev/null; then
    echo "Install micromamba (https://mamba.readthedocs.io), then run this again. It is needed for: $*" >&2
    return 1
  fi
  rm -rf "$folder"
  micromamba create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge "$@" >&2
  echo "$*" >"$folder/packages.txt"
}

# The servers that the tests start. Each has its own folder: Ollama crashes beside llama.cpp's libraries.
need_servers() {
  conda_packages "$TARGET/llama-server" 'llama.cpp=9222=cpu*'
  conda_packages "$TARGET/ollama" 'ollama=0.24.0=cpu*'
}

# The Python that runs checkpoints in the tests. conda-forge's PyTorch is far smaller than PyPI's, which brings CUDA.
need_torch() {
  conda_packages "$TARGET/torch" python=3.11 pip 'pytorch=2.13.0=cpu*' 'torchvision=0.28.0=cpu*'
  need_python torch
}

# Triton's Python backend misreads the arrays of NumPy 2.
need_triton() {
  [ -d "$TARGET/triton" ] || "$TOOLS/bin/python" -m pip install --quiet --no-deps --no-compile \
    --target "$TARGET/triton" nvidia-pytriton==0.7.0 numpy==1.26.4 >&2
}

# build_with_backends FOLDER CARGO_ARGUMENT...   puts the binary in FOLDER, and llama.cpp's libraries in FOLDER/lib
build_with_backends() {
  local folder=$1 messages llama binary link
  # llama-cpp-sys-2 leaves dangling links beside the binary, and fails on them if its build script runs again.
  for link in "$TARGET"/{,*/,*/*/}{debug,release}/{,deps/,examples/}lib{ggml,llama}*; do
    [ -e "$link" ] || rm -f "$link"
  done
  messages=$(cargo build --locked --message-format json-render-diagnostics "${@:2}")
  llama=$(sed -n '/"build-script-executed".*llama-cpp-sys-2/s/.*"out_dir":"\([^"]*\)".*/\1/p' <<<"$messages")
  binary=$(sed -n 's/.*"executable":"\([^"]*\)".*/\1/p' <<<"$messages")
  mkdir -p "$folder/lib"
  cp "$binary" "$folder"
  cp "$llama"/backends/* "$folder/lib"
  find "$llama"/lib* -maxdepth 1 ! -name '*common*' \( -name 'lib*.so*' -o -name 'lib*.dylib' \) -exec cp -P {} "$folder/lib" \;
}

# fetch_wheel FOLDER REQUIREMENT   unpacks a wheel for its libraries, which no Python will run
fetch_wheel() {
  PIP_ROOT_USER_ACTION=ignore python3 -m pip install --quiet --no-deps --no-compile --only-binary=:all: \
    --python-version 3.12 --target "$1" "$2" >&2
}

# shellcheck disable=SC2034  # Builds of ONNX Runtime that several scripts use.
WEBGPU_WHEEL=onnxruntime-webgpu==1.27.0 OPENVINO_WHEEL=onnxruntime-openvino==1.24.1 CUDA_WHEEL=onnxruntime-gpu==1.32.0

# need_wheels REQUIREMENT...   unpacks each into $TARGET/wheels/REQUIREMENT, unless that has been done
need_wheels() {
  local wheel
  for wheel in "$@"; do
    [ -d "$TARGET/wheels/$wheel" ] || fetch_wheel "$TARGET/wheels/$wheel" "$wheel"
  done
}

# For tests/tools/dry_cuda.c.
need_cuda_headers() {
  need_wheels nvidia-cuda-runtime==13.0.96 nvidia-cuda-crt==13.0.88
}

# Sets DRIFTGATE to a fresh bundle's binary, unless the caller has named one.
need_bundle() {
  [ -z "${DRIFTGATE:-}" ] || return 0
  local archive
  archive=$(scripts/bundle)
  rm -rf "$TARGET/unpacked" && mkdir -p "$TARGET/unpacked"
  tar -xzf "$archive" -C "$TARGET/unpacked" --strip-components 1
  export DRIFTGATE=$TARGET/unpacked/driftgate
  # A wheel in the active Python environment would otherwise come first.
  export ORT_DYLIB_PATH=$TARGET/unpacked/lib/onnxruntime/capi
}

# devtool MODULE ARGUMENT...   runs devtools.MODULE. With no PYTHON chosen, it takes the one in $TOOLS.
devtool() {
  use_python tools
  exec "$PYTHON" -m "devtools.$1" "${@:2}"
}
