/* A stand-in for libnvidia-ml.so.1 with four GPUs. Build with -DINIT=N to fail with NVML's error N. */
#include <stdio.h>

#ifndef INIT
#define INIT 0
#endif

enum { SUCCESS = 0, NO_PERMISSION = 4 };

struct memory {
    unsigned version;
    unsigned long long total, reserved, free, used;
};

int nvmlInit_v2(void) { return INIT; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = 4;
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *device) {
    *device = index + 1;
    return SUCCESS;
}

int nvmlDeviceGetName(long device, char *name, unsigned size) {
    (void)device;
    snprintf(name, size, "Stand-in GPU");
    return SUCCESS;
}

int nvmlDeviceGetUUID(long device, char *uuid, unsigned size) {
    snprintf(uuid, size, "GPU-%ld", device);
    return SUCCESS;
}

/* The last GPU refuses, as one in MIG mode does. */
int nvmlDeviceGetMemoryInfo_v2(long device, struct memory *memory) {
    memory->total = 80ULL << 30;
    return device == 4 ? NO_PERMISSION : SUCCESS;
}
