/*
 * A stand-in for libnvidia-ml.so.1, with the periods, timestamps and refusals that nvml.h and NVIDIA's open kernel
 * modules describe. All its state is in the folder NVML_STAND_IN, which tests/gpu/nvml.py writes and explains.
 */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#ifndef LIBRARY_VERSION
#define LIBRARY_VERSION 0
#endif
#define RING 72 /* GPUMON_SAMPLE_COUNT_PERFMON_UTIL */
#define MS 1000000LL
#define MAX_ROWS 4096
#define WHOLE (-1)

enum { SUCCESS, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, NO_PERMISSION, NOT_FOUND = 6, INSUFFICIENT_SIZE,
       DRIVER_NOT_LOADED = 9, TIMEOUT, GPU_IS_LOST = 15, VERSION_MISMATCH = 18 };
enum { COMPUTE, GRAPHICS, MPS };
typedef long long s64;
typedef unsigned long long u64;
struct device { int gpu, instance, session; };
typedef struct device *handle;
struct process { unsigned pid; u64 bytes; unsigned gpu_instance, compute_instance; };
struct process_sample { unsigned pid; u64 time_us; unsigned sm, memory, encoder, decoder; };
struct sample { u64 time_us, value; };
struct field { unsigned id, scope; s64 time_us, latency_us; int type, result; u64 value; };
struct event { handle device; u64 type, data; unsigned gpu_instance, compute_instance; };
struct gpm_sample { struct device device; s64 time; };
struct gpm_metric { unsigned id; int result; double value; char *names[3]; };
struct gpm_request { unsigned version, count; struct gpm_sample *first, *second; struct gpm_metric metrics[]; };
struct event_set { struct device device; int taken; };
struct pci_info { char legacy[16]; unsigned numbers[5]; char address[32]; };
struct memory_v2 { unsigned version; u64 total, reserved, free, used; };
struct table { int count; s64 rows[MAX_ROWS][6]; };

static int references, session;

static FILE *open_file(const char *name, const char *mode)
{
	char path[4096];

	snprintf(path, sizeof(path), "%s/%s", getenv("NVML_STAND_IN"), name);
	return fopen(path, mode);
}

/* As the present call found them: a line of a name and a number for each. */
static __thread char settings[4096] = "\n";

static s64 setting(const char *name, s64 otherwise)
{
	char key[80], *line;
	int length = snprintf(key, sizeof(key), "\n%s ", name);

	line = strstr(settings, key);
	return line ? atoll(line + length) : otherwise;
}

static s64 numbered_setting(const char *name, int number, s64 otherwise)
{
	char key[64];

	snprintf(key, sizeof(key), "%s_%d", name, number);
	return setting(key, otherwise);
}

static struct table *table(const char *name)
{
	static __thread struct table *read;
	FILE *file = open_file(name, "r");
	s64 *row;

	read = read ?: malloc(sizeof(*read));
	for (read->count = 0; read->count < MAX_ROWS; read->count++) {
		row = read->rows[read->count];
		if (fscanf(file, "%lld %lld %lld %lld %lld %lld", row, row + 1, row + 2, row + 3, row + 4, row + 5) != 6)
			break;
	}
	fclose(file);
	return read;
}

static s64 clock_ns(clockid_t clock)
{
	struct timespec time;

	clock_gettime(clock, &time);
	return time.tv_sec * 1000 * MS + time.tv_nsec;
}

static s64 now(void) { return setting("now_ns", 0) ?: clock_ns(CLOCK_MONOTONIC); }
static s64 period(void) { return setting("period_ms", 167) * MS; }

/* A sample keeps the wall-clock time at which it was taken, also if the clock is set later. */
static u64 stamp_us(s64 time)
{
	return (time + setting("wall_offset_ns", 0) + (time > setting("step_at_ns", 0) ? setting("step_ns", 0) : 0)) / 1000;
}

static int enter(const char *function, const struct device *device)
{
	FILE *log = open_file("calls", "a"), *file = open_file("settings", "r");

	settings[1 + fread(settings + 1, 1, sizeof(settings) - 2, file)] = 0;
	fclose(file);
	fprintf(log, "%s\n", function);
	fclose(log);
	if (device && (!references || device->session != session))
		abort(); /* a handle was used after nvmlShutdown */
	return device && numbered_setting("lost", device->gpu, 0) ? GPU_IS_LOST : setting(function, SUCCESS);
}
#define ENTER(device) do { int refusal = enter(__func__, device); if (refusal) return refusal; } while (0)

static int has_mig(handle device) { return numbered_setting("instances", device->gpu, 0) > 0; }
#define ENTER_WITHOUT_MIG(device) do { ENTER(device); if (has_mig(device)) return NOT_SUPPORTED; } while (0)

/* The percentage of a stretch in which a kernel ran, of one process or of any. */
static double busy(const struct table *kernels, const struct device *device, s64 pid, s64 start, s64 end)
{
	s64 sum = 0;

	for (int i = 0; i < kernels->count; i++) {
		const s64 *row = kernels->rows[i];
		s64 overlap = (row[4] < end ? row[4] : end) - (row[3] > start ? row[3] : start);

		if (row[0] == device->gpu && row[1] == device->instance && (!pid || row[2] == pid) && overlap > 0)
			sum += overlap * row[5];
	}
	return sum > 100 * (end - start) ? 100 : (double)sum / (end - start);
}

static int copy_out(void *to, unsigned *room, const void *from, unsigned count, size_t size)
{
	int fits = !count || (to && *room >= count);

	*room = count;
	if (!fits)
		return INSUFFICIENT_SIZE;
	memcpy(to, from, count * size);
	return SUCCESS;
}

static int new_handle(handle *out, int gpu, int instance)
{
	*out = malloc(sizeof(**out));
	**out = (struct device){ gpu, instance, session };
	return SUCCESS;
}

int nvmlInitWithFlags(unsigned flags)
{
	ENTER(NULL);
	if (setting("library_version", 0) != LIBRARY_VERSION)
		return VERSION_MISMATCH;
	if (!references++)
		enter("attached", NULL);
	return SUCCESS;
}

int nvmlShutdown(void)
{
	ENTER(NULL);
	if (!--references)
		session++, enter("detached", NULL);
	return SUCCESS;
}

const char *nvmlErrorString(int code) { return "error"; }

int nvmlSystemGetDriverVersion(char *text, unsigned size)
{
	ENTER(NULL);
	s64 version = setting("driver", 580065);

	snprintf(text, size, "%lld.%lld.01", version / 1000, version % 1000);
	return SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned *count) { ENTER(NULL); *count = setting("gpus", 1); return SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, handle *out) { ENTER(NULL); return new_handle(out, index, WHOLE); }

int nvmlDeviceGetHandleByPciBusId_v2(const char *address, handle *out)
{
	int gpu = strtol(strchr(address, ':') + 1, NULL, 16) - 0x17;

	ENTER(NULL);
	return gpu < setting("gpus", 1) ? new_handle(out, gpu, WHOLE) : NOT_FOUND;
}

int nvmlDeviceGetPciInfo_v3(handle device, struct pci_info *info)
{
	ENTER(device);
	memcpy(info->numbers, (unsigned[]){ 0, 0x17 + device->gpu, 0, 0x233010de, 0 }, sizeof(info->numbers));
	return SUCCESS;
}

/* Utilisation: of periods that have ended. */

int nvmlDeviceGetUtilizationRates(handle device, unsigned rates[2])
{
	ENTER_WITHOUT_MIG(device);
	s64 end = now() / period() * period();

	rates[0] = busy(table("kernels"), device, 0, end - period(), end) + 0.5;
	rates[1] = setting("memory_percent", 33);
	return SUCCESS;
}

int nvmlDeviceGetEncoderUtilization(handle d, unsigned *percent, unsigned *us) { ENTER_WITHOUT_MIG(d); *percent = 0; return SUCCESS; }

int nvmlDeviceGetDecoderUtilization(handle device, unsigned *percent, unsigned *us)
{
	ENTER_WITHOUT_MIG(device);
	*percent = setting("decoder_percent", 0);
	return SUCCESS;
}

int nvmlDeviceGetSamples(handle device, int kind, u64 seen_us, int *type, unsigned *count, struct sample *out)
{
	ENTER_WITHOUT_MIG(device);
	s64 length = period(), newest = now() / length, other = kind == 4 ? setting("decoder_percent", 0) : 0;
	s64 rests = setting("ring_rests", 0);
	struct sample all[RING + 3];
	struct table *kernels = table("kernels");
	unsigned found = 0;

	*type = 1;
	if (!out)
		return *count = RING + 3, SUCCESS;
	for (s64 end = (newest - RING + 1) * length; end <= newest * length; end += length) {
		all[found] = (struct sample){ stamp_us(end), kind == 1 ? busy(kernels, device, 0, end - length, end) + 0.5 : other };
		found += all[found].time_us > seen_us && (all[found].value || !rests);
	}
	if (found && setting("rubbish", 0)) {
		all[found++] = (struct sample){ 0, 50 };
		all[found++] = (struct sample){ 1ULL << 62, 50 };
		all[found++] = (struct sample){ stamp_us(now()) - 1, 4000000000 };
	}
	return found ? copy_out(out, count, all, found, sizeof(*all)) : NOT_FOUND;
}

/* Processes: their pids are the caller's from 535.113 in the lists, and from 570.86 in the samples. */

static int list_processes(handle device, int list, unsigned *count, struct process *out)
{
	struct table *processes = table("processes");
	struct process all[64];
	unsigned found = 0;

	if (has_mig(device) && device->instance == WHOLE)
		return NO_PERMISSION;
	for (int i = 0; i < processes->count; i++) {
		s64 *row = processes->rows[i], pid = setting("driver", 580065) >= 535113 ? row[2] : row[3];

		if (row[0] == device->gpu && row[1] == device->instance && row[5] == list && pid)
			all[found++] = (struct process){ pid, row[4], row[1], 0 };
	}
	return copy_out(out, count, all, found, sizeof(*all));
}

int nvmlDeviceGetComputeRunningProcesses_v3(handle d, unsigned *n, struct process *out) { ENTER(d); return list_processes(d, COMPUTE, n, out); }
int nvmlDeviceGetGraphicsRunningProcesses_v3(handle d, unsigned *n, struct process *out) { ENTER(d); return list_processes(d, GRAPHICS, n, out); }
int nvmlDeviceGetMPSComputeRunningProcesses_v3(handle d, unsigned *n, struct process *out) { ENTER(d); return list_processes(d, MPS, n, out); }

int nvmlDeviceGetProcessUtilization(handle device, struct process_sample *out, unsigned *count, u64 seen_us)
{
	ENTER_WITHOUT_MIG(device);
	s64 length = period(), end = now() / length * length, start = end, pids[64][2];
	struct table *rows = table("processes");
	struct process_sample all[64 + 3];
	unsigned processes = 0, found = 0;

	while (end - start < RING * length && stamp_us(start) > seen_us)
		start -= length;
	for (int i = 0; i < rows->count; i++)
		if (rows->rows[i][0] == device->gpu && rows->rows[i][5] != GRAPHICS)
			memcpy(pids[processes++], rows->rows[i] + 2, sizeof(*pids));
	rows = table("kernels");
	for (unsigned i = 0; i < processes && start < end; i++) {
		unsigned pid = setting("driver", 580065) >= 570086 && pids[i][0] ? pids[i][0] : pids[i][1];

		all[found] = (struct process_sample){ pid, stamp_us(end), busy(rows, device, pids[i][1], start, end) + 0.5 };
		found += all[found].sm > 0;
	}
	if (found && setting("rubbish", 0)) { /* as in Syllo/nvtop#110 */
		all[found++] = (struct process_sample){ all[0].pid, 1ULL << 62, 3 };
		all[found++] = (struct process_sample){ all[0].pid, stamp_us(end), 4000000000 };
		all[found++] = (struct process_sample){ 0, 0, 0 };
	}
	return found ? copy_out(out, count, all, found, sizeof(*all)) : NOT_FOUND;
}

/* MIG: instance number n has the GPU instance id n + 1. */

int nvmlDeviceGetMigMode(handle d, unsigned *current, unsigned *pending) { ENTER(d); *current = *pending = has_mig(d); return SUCCESS; }
int nvmlDeviceGetMaxMigDeviceCount(handle d, unsigned *count) { ENTER(d); *count = 7; return SUCCESS; }
int nvmlDeviceGetGpuInstanceId(handle d, unsigned *id) { ENTER(d); *id = d->instance; return SUCCESS; }

int nvmlDeviceGetMigDeviceHandleByIndex(handle device, unsigned index, handle *out)
{
	ENTER(device);
	return index < numbered_setting("instances", device->gpu, 0) ? new_handle(out, device->gpu, index + 1) : NOT_FOUND;
}

/* GPM, on Hopper and later. Its counters are renewed every 100 ms. */

static int gpm_sample(handle device, int instance, struct gpm_sample *sample)
{
	*sample = (struct gpm_sample){ { device->gpu, instance, session }, now() / (100 * MS) * 100 * MS };
	return setting("gpm", 0) ? SUCCESS : NOT_SUPPORTED;
}

int nvmlGpmQueryDeviceSupport(handle d, unsigned support[2]) { ENTER(d); support[1] = setting("gpm", 0); return SUCCESS; }
int nvmlGpmSampleAlloc(struct gpm_sample **sample) { ENTER(NULL); *sample = calloc(1, sizeof(**sample)); return SUCCESS; }
int nvmlGpmSampleFree(struct gpm_sample *sample) { ENTER(NULL); free(sample); return SUCCESS; }
int nvmlGpmSampleGet(handle d, struct gpm_sample *sample) { ENTER(d); return gpm_sample(d, WHOLE, sample); }
int nvmlGpmMigSampleGet(handle d, unsigned instance, struct gpm_sample *sample) { ENTER(d); return gpm_sample(d, instance, sample); }

int nvmlGpmMetricsGet(struct gpm_request *request)
{
	struct gpm_sample *first = request->first, *second = request->second;
	double percent;

	ENTER(&second->device);
	if (request->version != 1 || second->time <= first->time)
		return INVALID_ARGUMENT;
	percent = busy(table("kernels"), &second->device, 0, first->time, second->time);
	for (struct gpm_metric *metric = request->metrics; metric < request->metrics + request->count; metric++) {
		s64 given = metric->id == 1 ? 100 : numbered_setting("gpm", metric->id, -1);

		if (metric->id == 2)
			given = numbered_setting("sm_percent", second->device.gpu, given);
		metric->result = given < 0 ? NOT_SUPPORTED : SUCCESS;
		metric->value = metric->id < 20 ? given * percent / 100 : given;
	}
	return SUCCESS;
}

/* The rest. */

int nvmlDeviceGetMemoryInfo_v2(handle device, struct memory_v2 *memory)
{
	ENTER(device);
	if (has_mig(device) && device->instance == WHOLE)
		return NO_PERMISSION;
	memory->total = (device->instance == WHOLE ? 81559ULL : 9984ULL) << 20;
	memory->reserved = 469 << 20;
	memory->used = setting("used_bytes", 5LL << 30);
	return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(handle device, u64 bytes[3])
{
	ENTER(device);
	bytes[0] = 81559ULL << 20;
	bytes[2] = setting("used_bytes", 5LL << 30) + (469 << 20);
	return has_mig(device) ? NO_PERMISSION : SUCCESS;
}

/* The clocks are graphics, SM, memory and video. */
int nvmlDeviceGetClockInfo(handle d, int clock, unsigned *mhz) { ENTER(d); *mhz = (int[]){ 1, 1755, 2619, 1 }[clock]; return SUCCESS; }
int nvmlDeviceGetMaxClockInfo(handle d, int clock, unsigned *mhz) { ENTER(d); *mhz = (int[]){ 1, 1980, 2620, 1 }[clock]; return SUCCESS; }
int nvmlDeviceGetTemperature(handle d, int sensor, unsigned *celsius) { ENTER(d); *celsius = 61; return SUCCESS; }
int nvmlDeviceGetPowerUsage(handle d, unsigned *milliwatts) { ENTER(d); *milliwatts = 70000; return SUCCESS; }
int nvmlDeviceGetEnforcedPowerLimit(handle d, unsigned *milliwatts) { ENTER(d); *milliwatts = 700000; return SUCCESS; }
int nvmlDeviceGetTotalEnergyConsumption(handle d, u64 *millijoules) { ENTER(d); *millijoules = now() / MS * 300; return SUCCESS; }
int nvmlDeviceGetCurrentClocksThrottleReasons(handle d, u64 *bits) { ENTER(d); *bits = setting("throttle_bits", 1); return SUCCESS; }

int nvmlDeviceGetNvLinkState(handle device, unsigned link, unsigned *is_up)
{
	ENTER(device);
	*is_up = link >= setting("links_down", 0);
	return link < setting("field_91", 0) ? SUCCESS : NOT_SUPPORTED;
}

/* Each field succeeds or fails by itself. One that fits 32 bits has rubbish in the rest of the union. */
int nvmlDeviceGetFieldValues(handle device, int count, struct field *fields)
{
	ENTER(device);
	for (struct field *field = fields; field < fields + count; field++) {
		s64 value = numbered_setting("field", field->id, -1);
		int is_narrow = field->id == 82 || field->id == 91 || field->id == 94 || (field->id >= 142 && field->id <= 145);

		field->result = value < 0 ? NOT_SUPPORTED : SUCCESS;
		value += numbered_setting("field_rate", field->id, 0) * (now() / MS) / 1000;
		if ((field->id == 138 || field->id == 139) && field->scope != ~0U)
			value /= 18; /* one link */
		field->type = is_narrow ? 1 : 3;
		field->value = is_narrow ? value | 0xdeadULL << 32 : value;
	}
	return SUCCESS;
}

int nvmlEventSetCreate(struct event_set **set) { ENTER(NULL); *set = calloc(1, sizeof(**set)); return SUCCESS; }
int nvmlEventSetFree(struct event_set *set) { ENTER(NULL); free(set); return SUCCESS; }

int nvmlDeviceRegisterEvents(handle device, u64 types, struct event_set *set)
{
	ENTER(device);
	*set = (struct event_set){ *device, table("xids")->count };
	return types == 8 ? SUCCESS : NOT_SUPPORTED;
}

int nvmlEventSetWait_v2(struct event_set *set, struct event *event, unsigned timeout_ms)
{
	struct table *xids = table("xids");

	while (set->taken < xids->count) {
		s64 *row = xids->rows[set->taken++];

		if (row[0] == set->device.gpu)
			return *event = (struct event){ &set->device, 8, row[1] }, SUCCESS;
	}
	ENTER(&set->device);
	return TIMEOUT;
}
