# For test builds: one CPU backend (AVX2 on x86-64) in place of fourteen. The crate turns all of them on after it has
# read the environment, so this is given as CMAKE_PROJECT_INCLUDE.
set(GGML_CPU_ALL_VARIANTS OFF)
include(${CMAKE_CURRENT_LIST_DIR}/llama.cmake)
