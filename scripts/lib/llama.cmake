# llama-cpp-2 always asks for llama.cpp's "common" library, which we do not link, and which takes minutes to compile.
set(LLAMA_BUILD_COMMON OFF)

# On Linux, it also builds a linked-in llama.cpp for the oldest Arm CPU. A server's own build is for its host.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64"
   AND NOT CMAKE_CROSSCOMPILING AND NOT GGML_BACKEND_DL)
  set(GGML_NATIVE ON)
endif()
