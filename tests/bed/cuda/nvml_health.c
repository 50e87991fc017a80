/* The part of NVML that health is read by. ~/nvml/gpus has the UUIDs. ~/nvml/xid, "INDEX NUMBER", is one event. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { NOT_SUPPORTED = 3, NOT_FOUND = 6, TIMEOUT = 10, RECOVERY_ACTION = 230, XID_EVENT = 8 };
struct event { long device; unsigned long long type, data; unsigned instance, compute_instance; };
struct field { unsigned id, scope; long long time, latency; unsigned type, status; unsigned long long value; };
struct memory { unsigned version; unsigned long long total, reserved, free, used; };
static char uuids[16][96];
static unsigned count;

static const char *path(const char *name) {
    static char text[512];
    snprintf(text, sizeof text, "%s/nvml/%s", getenv("HOME"), name);
    return text;
}

int nvmlInitWithFlags(unsigned flags) {
    FILE *file = fopen(path("gpus"), "r");
    for (count = 0; fscanf(file, "%95s", uuids[count]) == 1; count++) {}
    return fclose(file);
}

/* A handle is the index plus one. */
int nvmlDeviceGetHandleByUUID(const char *uuid, long *handle) {
    for (*handle = 1; *handle <= count; ++*handle)
        if (!strcmp(uuids[*handle - 1], uuid)) return 0;
    return NOT_FOUND;
}

int nvmlDeviceGetFieldValues(long handle, int fields, struct field *field) {
    field->status = field->id == RECOVERY_ACTION ? 0 : NOT_SUPPORTED;
    return 0;
}

int nvmlEventSetWait_v2(long set, struct event *event, unsigned milliseconds) {
    for (unsigned waited = 0; waited < milliseconds; waited += 500) {
        FILE *file = fopen(path("xid"), "r");
        if (file) {
            fscanf(file, "%ld %llu", &event->device, &event->data);
            event->device++, event->type = XID_EVENT;
            fclose(file);
            return unlink(path("xid"));
        }
        usleep(500000);
    }
    return TIMEOUT;
}

int nvmlShutdown(void) { return 0; }
const char *nvmlErrorString(int error) { return "Not Supported"; }
int nvmlDeviceGetCount_v2(unsigned *answer) { *answer = count; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) { *handle = index + 1; return 0; }
int nvmlDeviceGetName(long handle, char *name, unsigned size) { strcpy(name, "NVIDIA H100 80GB HBM3"); return 0; }
int nvmlDeviceGetUUID(long handle, char *uuid, unsigned size) { strcpy(uuid, uuids[handle - 1]); return 0; }
int nvmlDeviceGetUtilizationRates(long handle, unsigned *rates) { rates[0] = 0; return 0; }
int nvmlDeviceGetMemoryInfo_v2(long handle, struct memory *memory) { memory->used = 0; return 0; }
int nvmlDeviceGetTemperature(long handle, int sensor, unsigned *celsius) { *celsius = 40 + handle; return 0; }
int nvmlEventSetCreate(long *set) { *set = 1; return 0; }
int nvmlDeviceGetSupportedEventTypes(long handle, unsigned long long *types) { *types = 0xff9f; return 0; }
int nvmlDeviceRegisterEvents(long handle, unsigned long long types, long set) { return 0; }
