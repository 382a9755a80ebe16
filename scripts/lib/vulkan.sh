# shellcheck shell=bash
# Vulkan's build tools and software device, from conda-forge. Debian 12's headers do not compile llama.cpp's Vulkan
# backend, and its Mesa crashes the WebGPU provider. Source common.sh first.

# The versions are pinned: objects compiled with two versions of the headers link and then crash, and a later
# glslang writes shaders that this spirv-tools rejects.
need_vulkan_sdk() {
  conda_packages "$TARGET/vulkan" libvulkan-headers=1.4.341 libvulkan-loader=1.4.341 spirv-headers=1.4.350 \
    shaderc=2025.5 glslang=16.2 spirv-tools=2026.2
  export VULKAN_SDK=$TARGET/vulkan
}

# Makes Mesa's software device the only Vulkan device.
use_software_vulkan() {
  local mesa=$TARGET/mesa
  conda_packages "$mesa" mesa-lavapipe=26.2 libvulkan-loader=1.4
  # The loader alone, so that conda's other libraries do not replace the system's.
  mkdir -p "$mesa/loader"
  ln -sf ../lib/libvulkan.so.1 "$mesa/loader"
  export LD_LIBRARY_PATH=$mesa/loader${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
  export VK_DRIVER_FILES=$mesa/share/vulkan/icd.d/lvp_icd.x86_64.json
  export XDG_RUNTIME_DIR=${XDG_RUNTIME_DIR:-/tmp} MESA_SHADER_CACHE_DIR=$mesa/shader-cache
}
