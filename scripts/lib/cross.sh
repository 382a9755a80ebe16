# shellcheck shell=bash
# Compilers for Arm and an emulator of it, from conda-forge, on an x86-64 Linux host. Source common.sh first.

CROSS=$TARGET/cross

# llama.cpp's SME variants need GCC 14. ONNX Runtime's wheel needs glibc 2.28.
use_cross_tools() {
  conda_packages "$CROSS" rust=1.96.0 rust-src=1.96.0 rust-std-aarch64-apple-darwin=1.96.0 \
    gxx_impl_linux-aarch64=14 sysroot_linux-aarch64=2.28 qemu-execve-aarch64=10
  export PATH=$CROSS/bin:$PATH
}

# cross_build FOLDER   builds the wheel's features for aarch64 Linux, as build_with_backends lays them out
cross_build() (
  local gnu=aarch64-conda-linux-gnu
  need_vulkan_sdk
  # conda-forge has no Vulkan loader for Arm, so the backend is linked against an empty one, and is never run.
  mkdir -p "$CROSS/loader"
  [ -f "$CROSS/loader/libvulkan.so" ] || "$gnu-gcc" -shared -xc /dev/null -o "$CROSS/loader/libvulkan.so"
  # It has no standard library for this Rust either, so that is built from source.
  export RUSTC_BOOTSTRAP=1 CARGO_UNSTABLE_BUILD_STD=std
  export CC_aarch64_unknown_linux_gnu=$gnu-gcc CXX_aarch64_unknown_linux_gnu=$gnu-g++ AR_aarch64_unknown_linux_gnu=$gnu-ar
  export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=$gnu-gcc
  export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUSTFLAGS="-L $CROSS/loader"
  export BINDGEN_EXTRA_CLANG_ARGS=--sysroot=$CROSS/$gnu/sysroot
  export CMAKE_PROJECT_INCLUDE=$PWD/scripts/lib/cross-vulkan.cmake EMPTY_VULKAN_LOADER=$CROSS/loader/libvulkan.so
  build_with_backends "$1" --release --features dynamic-backends,vulkan --target aarch64-unknown-linux-gnu \
    --target-dir "$TARGET/cross-build"
  cp -L "$("$gnu-g++" -print-file-name=libstdc++.so.6)" "$("$gnu-gcc" -print-file-name=libgcc_s.so.1)" "$1/lib"
)

# under_qemu COMMAND...   runs a command that may start aarch64 programs, as driftgate starts its own worker.
# QEMU is registered in a namespace of its own, so the host stays as it was. That needs Linux 6.7.
under_qemu() {
  # The ELF header's machine field, at offset 18, is 0xb7 for aarch64.
  local rule=":aarch64:M:18:\\xb7\\x00::$CROSS/bin/qemu-execve-aarch64:" registry=/proc/sys/fs/binfmt_misc
  # shellcheck disable=SC2016  # The inner shell expands these.
  QEMU_LD_PREFIX=$CROSS/aarch64-conda-linux-gnu/sysroot unshare --user --map-root-user --mount bash -ec \
    'mount -t binfmt_misc none "$1"; printf %s "$2" >"$1/register"; exec "${@:3}"' - "$registry" "$rule" "$@"
}
