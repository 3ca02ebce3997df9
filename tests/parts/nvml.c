/* A stand-in for libnvidia-ml.so.1. It reads its state from files in FOLDER at every call,
 * so a test can break it while an agent watches. Each file holds a number; NAME.N is for GPU N.
 *
 *   init, count, first   what nvmlInit returns; how many GPUs (4); the first one's number (1)
 *   version              the driver's, before the dot (550)
 *   hang, cold           calls block while it is 1; the seconds that nvmlInit takes
 *   recovery.N           its recovery action; without the file, the driver is too old to give one
 *   switches.N           the state of its link to the NVSwitches: 2 in progress, 3 done, 4 done and failed
 *   persistent           0 for no persistence mode
 *   error.N              what every reading of that GPU returns
 *   ecc.N, remap.N       uncorrected errors; 1 for a pending remapping
 *   busy.N               how busy it is, in percent (50)
 *   mig.N                1 for MIG mode, with two instances
 *   xids.N               Xids to deliver, one a line, where -1 turns `hang` on; the file is consumed
 *
 * With OLD_DRIVER defined it lacks the calls that came after driver 470. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, TIMEOUT = 10, MIG = 100 };
typedef unsigned long long u64;

static const char *path(const char *name, long gpu) {
    static char text[4096];
    snprintf(text, sizeof text, gpu ? "%s/%s.%ld" : "%s/%s", FOLDER, name, gpu);
    return text;
}

static int setting(const char *name, long gpu, int value) {
    FILE *file = fopen(path(name, gpu), "r");
    if (file) {
        int found;
        value = fscanf(file, "%d", &found) == 1 ? found : value;
        fclose(file);
    }
    return value;
}

static int answer(long gpu) { return setting("error", gpu, SUCCESS); }

int nvmlInit_v2(void) {
    sleep(setting("cold", 0, 0));
    return setting("init", 0, SUCCESS);
}

int nvmlSystemGetDriverVersion(char *version, unsigned size) {
    snprintf(version, size, "%d.1", setting("version", 0, 550));
    return SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    while (setting("hang", 0, 0))
        usleep(20000);
    *count = setting("count", 0, 4);
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *gpu) {
    *gpu = index + setting("first", 0, 1);
    return SUCCESS;
}

int nvmlDeviceGetUUID(long gpu, char *uuid, unsigned size) {
    snprintf(uuid, size, gpu >= MIG ? "MIG-%ld" : "GPU-%ld", gpu);
    return SUCCESS;
}

int nvmlDeviceGetName(long gpu, char *name, unsigned size) {
    snprintf(name, size, gpu == 3 ? "Stand-in A10" : "Stand-in A100-80GB");
    return answer(gpu);
}

/* Not in the order of the indices: GPUs 1 to 4 have 2, 0, 3 and 1. */
int nvmlDeviceGetMinorNumber(long gpu, unsigned *minor) {
    *minor = (unsigned[]){1, 2, 0, 3}[gpu % 4];
    return answer(gpu);
}

struct pci { char legacy[16]; unsigned domain, bus, device, id, subsystem; char name[32]; };

int nvmlDeviceGetPciInfo_v3(long gpu, struct pci *pci) {
    *pci = (struct pci){.domain = gpu};
    return answer(gpu);
}

#ifdef OLD_DRIVER
int nvmlDeviceGetMemoryInfo(long gpu, u64 total_free_used[3]) {
    total_free_used[0] = 16ULL << 30;
    total_free_used[2] = 1 << 30;
    return answer(gpu);
}
#else
struct fabric { unsigned char cluster[16]; int status; unsigned clique; unsigned char state; };

int nvmlDeviceGetGpuFabricInfo(long gpu, struct fabric *fabric) {
    int state = setting("switches", gpu, 0);
    *fabric = (struct fabric){.state = state == 4 ? 3 : state, .status = state == 4 ? TIMEOUT : SUCCESS};
    return answer(gpu);
}

struct memory { unsigned version; u64 total, reserved, free, used; };

int nvmlDeviceGetMemoryInfo_v2(long gpu, struct memory *memory) {
    memory->total = (gpu >= MIG ? 10ULL : gpu == 3 ? 24ULL : 80ULL) << 30;
    memory->used = 1 << 30;
    return setting("mig", gpu, 0) ? NO_PERMISSION : answer(gpu);
}
#endif

int nvmlDeviceGetPersistenceMode(long gpu, int *mode) {
    *mode = setting("persistent", 0, 1);
    return answer(gpu);
}

int nvmlDeviceGetUtilizationRates(long gpu, unsigned rates[2]) {
    rates[0] = rates[1] = setting("busy", gpu, 50);
    return setting("mig", gpu, 0) ? NOT_SUPPORTED : answer(gpu);
}

int nvmlDeviceGetTemperature(long gpu, int sensor, unsigned *degrees) {
    *degrees = 60 + sensor;
    return answer(gpu);
}

int nvmlDeviceGetPowerUsage(long gpu, unsigned *milliwatts) {
    *milliwatts = 250500;
    return answer(gpu);
}

int nvmlDeviceGetCurrentClocksThrottleReasons(long gpu, u64 *reasons) {
    *reasons = 0x4;
    return answer(gpu);
}

int nvmlDeviceGetTotalEccErrors(long gpu, int uncorrected, int lifetime, u64 *errors) {
    *errors = lifetime ? 99 : uncorrected ? setting("ecc", gpu, 0) : 7;
    return answer(gpu);
}

struct field { unsigned id, scope; long long time, latency; int type, result; u64 value; };

int nvmlDeviceGetFieldValues(long gpu, int count, struct field *fields) {
    for (struct field *field = fields; field < fields + count; field++) {
        int value = field->id == 230 ? setting("recovery", gpu, -1) : field->id == 144 && setting("remap", gpu, 0);
        *field = (struct field){.id = field->id, .type = 1, .value = value, .result = value < 0 ? NOT_SUPPORTED : SUCCESS};
    }
    return answer(gpu);
}

int nvmlDeviceGetMigMode(long gpu, unsigned *current, unsigned *pending) {
    *current = *pending = setting("mig", gpu, 0);
    return answer(gpu);
}

int nvmlDeviceGetMaxMigDeviceCount(long gpu, unsigned *slots) {
    *slots = 7;
    return answer(gpu);
}

int nvmlDeviceGetMigDeviceHandleByIndex(long gpu, unsigned slot, long *instance) {
    *instance = gpu * MIG + slot;
    return slot == 0 || slot == 2 ? SUCCESS : NOT_FOUND;
}

struct set { long gpu; FILE *pending; };
struct event { long gpu; u64 type, xid; unsigned instances[2]; };

int nvmlEventSetCreate(struct set **set) {
    *set = calloc(1, sizeof **set);
    return SUCCESS;
}

int nvmlDeviceRegisterEvents(long gpu, u64 types, struct set *set) {
    set->gpu = gpu;
    return types == 0x8 ? SUCCESS : NOT_SUPPORTED;
}

int nvmlEventSetWait_v2(struct set *set, struct event *event, unsigned milliseconds) {
    if (!set->pending && (set->pending = fopen(path("xids", set->gpu), "r")))
        unlink(path("xids", set->gpu));
    *event = (struct event){.gpu = set->gpu, .type = 0x8};
    if (set->pending && fscanf(set->pending, "%llu", &event->xid) == 1 && event->xid != -1ULL)
        return SUCCESS;
    if (event->xid == -1ULL) {
        FILE *hang = fopen(path("hang", 0), "w");
        fputs("1", hang);
        fclose(hang);
    }
    if (set->pending)
        fclose(set->pending);
    set->pending = NULL;
    usleep(milliseconds * 1000);
    return TIMEOUT;
}
