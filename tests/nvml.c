/* Stands in for the NVIDIA driver's library, with nvml.h's signatures: one GPU, fixed readings.
 *
 * The GPU has a fault while the file $NVML_FAULTS/gpu-$DSJOB_NODE_NAME exists. It holds one of:
 *   xid N      one event with this Xid, after which the file is removed
 *   ecc N      the count of uncorrectable ECC errors
 *   action N   the recovery action
 *   error N    what the ECC query returns
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct { unsigned gpu, memory; } Utilization;
typedef struct { void *gpu; unsigned long long type, data; unsigned instances[2]; } Event;
typedef struct {
  unsigned id, scope;
  long long time, latency;
  unsigned type, error;
  union { double real; unsigned count; } value;
} Field;

enum { INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, TIMEOUT = 10, XID_EVENTS = 8, RECOVERY_ACTION = 230 };
static int the_gpu;
static unsigned long long registered;

static unsigned fault(const char *kind) {
  const char *folder = getenv("NVML_FAULTS"), *node = getenv("DSJOB_NODE_NAME");
  char path[4096], found[16] = "";
  unsigned number = 0;
  snprintf(path, sizeof path, "%s/gpu-%s", folder ? folder : "", node ? node : "");
  FILE *file = folder ? fopen(path, "r") : NULL;
  if (!file) return 0;
  int matches = fscanf(file, "%15s %u", found, &number) == 2 && !strcmp(found, kind);
  fclose(file);
  if (matches && !strcmp(kind, "xid")) remove(path);
  return matches ? number : 0;
}

int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 1; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **gpu) { *gpu = &the_gpu; return index; }

int nvmlDeviceGetUUID(void *gpu, char *uuid, unsigned size) {
  strncpy(uuid, "GPU-made-up", size);
  return gpu != &the_gpu;
}

int nvmlDeviceGetUtilizationRates(void *gpu, Utilization *percent) {
  *percent = (Utilization){75, 10};
  return gpu != &the_gpu;
}

int nvmlDeviceGetPowerUsage(void *gpu, unsigned *milliwatts) {
  *milliwatts = 250000;
  return gpu != &the_gpu;
}

int nvmlDeviceGetTemperature(void *gpu, int sensor, unsigned *celsius) {
  *celsius = 60;
  return gpu != &the_gpu || sensor;
}

int nvmlEventSetCreate(void **set) { *set = &registered; return 0; }

int nvmlDeviceRegisterEvents(void *gpu, unsigned long long types, unsigned long long *set) {
  *set = types;
  return gpu != &the_gpu;
}

int nvmlEventSetWait_v2(unsigned long long *set, Event *event, unsigned milliseconds) {
  unsigned xid = *set & XID_EVENTS ? fault("xid") : 0;
  *event = (Event){&the_gpu, XID_EVENTS, xid};
  return xid ? 0 : TIMEOUT;
}

int nvmlDeviceGetTotalEccErrors(void *gpu, int type, int counter, unsigned long long *count) {
  *count = type == 1 && counter == 0 ? fault("ecc") : 0;
  return gpu == &the_gpu ? fault("error") : INVALID_ARGUMENT;
}

int nvmlDeviceGetFieldValues(void *gpu, int count, Field *fields) {
  fields->error = fields->id == RECOVERY_ACTION ? 0 : NOT_SUPPORTED;
  fields->value.count = fault("action");
  return gpu != &the_gpu || count != 1;
}
