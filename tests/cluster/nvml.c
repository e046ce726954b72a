/* Stands in for the NVIDIA driver's library, with nvml.h's signatures: one GPU, fixed readings. */
#include <string.h>

typedef struct { unsigned gpu, memory; } Utilization;
static int the_gpu;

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
