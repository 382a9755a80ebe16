# llama-cpp-2 always asks for llama.cpp's "common" library, which we do not link, and which takes minutes to compile.
set(LLAMA_BUILD_COMMON OFF)
