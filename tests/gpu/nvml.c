/* A stand-in for libnvidia-ml.so.1 with one GPU. NVML_FAULT is no-driver, mig, old or lost. */
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { SUCCESS, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, DRIVER_NOT_LOADED = 9, GPU_IS_LOST = 15 };
typedef unsigned long long u64;
typedef void *device;
struct process { unsigned pid; u64 bytes; unsigned gpu_instance, compute_instance; };
struct sample { unsigned pid; u64 time_us; unsigned sm, memory, encoder, decoder; };

static int fault(const char *name) { return getenv("NVML_FAULT") && !strcmp(getenv("NVML_FAULT"), name); }
static int health(void) { return fault("lost") ? GPU_IS_LOST : SUCCESS; }
static int sampling(void) { return fault("mig") ? NOT_SUPPORTED : health(); }

static u64 now_us(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000ULL + now.tv_nsec / 1000;
}

static int copy_out(void *to, unsigned *room, const void *from, unsigned count, size_t size)
{
	int fits = to && *room >= count;

	*room = count;
	if (!fits)
		return INSUFFICIENT_SIZE;
	memcpy(to, from, count * size);
	return SUCCESS;
}

int nvmlInitWithFlags(unsigned flags) { return fault("no-driver") ? DRIVER_NOT_LOADED : SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
const char *nvmlErrorString(int code) { return "error"; }

int nvmlDeviceGetHandleByPciBusId_v2(const char *address, device *handle)
{
	*handle = handle;
	return strcmp(address, "0000:17:00.0") ? NOT_FOUND : SUCCESS;
}

int nvmlDeviceGetUtilizationRates(device d, unsigned rates[2]) { rates[0] = 80; rates[1] = 33; return sampling(); }
int nvmlDeviceGetEncoderUtilization(device d, unsigned *percent, unsigned *period) { *percent = 0; return sampling(); }
int nvmlDeviceGetDecoderUtilization(device d, unsigned *percent, unsigned *period) { *percent = 20; return sampling(); }
int nvmlDeviceGetMemoryInfo(device d, u64 bytes[3]) { bytes[2] = 5ULL << 30; return health(); }
int nvmlDeviceGetClockInfo(device d, int clock, unsigned *mhz) { *mhz = clock == 1 ? 1755 : 1; return health(); }
int nvmlDeviceGetPowerUsage(device d, unsigned *milliwatts) { *milliwatts = 70000; return health(); }
int nvmlDeviceGetCurrentClocksThrottleReasons(device d, u64 *reasons) { *reasons = 0x1 | 0x4; return health(); }

int nvmlDeviceGetTotalEnergyConsumption(device d, u64 *millijoules)
{
	*millijoules = now_us() * 300 / 1000;
	return fault("old") ? NOT_SUPPORTED : health();
}

int nvmlDeviceGetComputeRunningProcesses_v3(device d, unsigned *count, struct process *out)
{
	const struct process all[] = { { 41, 3ULL << 30 }, { 42, ~0ULL }, { 999, 1 << 20 } };

	return health() ?: copy_out(out, count, all, 3, sizeof(*all));
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(device d, unsigned *count, struct process *out)
{
	const struct process all[] = { { 41, 3ULL << 30 } };

	return health() ?: copy_out(out, count, all, 1, sizeof(*all));
}

int nvmlDeviceGetProcessUtilization(device d, struct sample *out, unsigned *count, u64 last_seen_us)
{
	const struct sample all[] = { { 41, now_us() - 1, 40, 9, 0, 20 }, { 41, now_us(), 60, 9, 0, 20 }, { 999, now_us(), 30 } };

	return sampling() ?: copy_out(out, count, all, 3, sizeof(*all));
}
