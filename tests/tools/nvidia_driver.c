/* A stand-in for libcuda.so.1 and libnvidia-ml.so.1 that only lists GPUs: CUDA sees one, of the two attached. */
#include <string.h>

int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGet(int *card, int ordinal) { *card = ordinal; return 0; }
int cuDeviceGetName(char *name, int length, int card) { strcpy(name, "Stand-in"); return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int card) { *value = 8; return 0; }

enum { GPU_IS_LOST = 15 };
int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **card) { *card = 0; return index == 0 ? 0 : GPU_IS_LOST; }
