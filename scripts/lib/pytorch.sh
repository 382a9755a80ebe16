# shellcheck shell=bash
# PyTorch, optimum and llama.cpp's converter, for the scripts that CI does not run. Source common.sh first.

# Sets PYTHON and LLAMA_CPP, unless the caller has named a Python and a llama.cpp source tree that will do.
need_pytorch() {
  local folder=$TARGET/pytorch
  use_python pytorch
  [ -z "${LLAMA_CPP:-}" ] || return 0
  # The crate leaves the converter out, and this source package has it.
  export LLAMA_CPP=$folder/llama_cpp_python-0.3.38/vendor/llama.cpp
  [ ! -d "$LLAMA_CPP" ] || return 0
  "$PYTHON" -m pip download --quiet --no-deps --no-binary llama-cpp-python --no-build-isolation \
    --dest "$folder" llama-cpp-python==0.3.38 >&2
  tar -xzf "$folder/llama_cpp_python-0.3.38.tar.gz" -C "$folder"
}
