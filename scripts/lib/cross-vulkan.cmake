# For scripts/test-arm: the SDK's headers and shader compiler suit any target, but its loader is the host's.
set(Vulkan_LIBRARY $ENV{EMPTY_VULKAN_LOADER})
include(${CMAKE_CURRENT_LIST_DIR}/llama.cmake)
