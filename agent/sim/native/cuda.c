/* libcuda.so.1: enough to tell its version, and whether CUDA could start. */
#include "client.h"

#include <stdlib.h>

enum { SUCCESS = 0, INVALID_VALUE = 1, NO_DEVICE = 100 };

/* Overwritten in the file when a driver is installed. */
EXPORT char gpuSimCudaVersion[32] = "@CUDA_VERSION@";

EXPORT int cuDriverGetVersion(int *version) {
    if (!version) return INVALID_VALUE;
    *version = atoi(gpuSimCudaVersion);
    return SUCCESS;
}

EXPORT int cuInit(unsigned flags) {
    int code = NO_DEVICE;
    forward(__func__, (uint64_t[6]){flags}, &code);
    return code;
}
