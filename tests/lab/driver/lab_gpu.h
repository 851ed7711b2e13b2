/* SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only */
/*
 * A stand-in for the i915 and Xe drivers: their PMUs, sysfs files, fdinfo and runtime power management,
 * over engines that are only arithmetic on the clock. docs/lab.md describes its controls.
 */
#include <linux/pci.h>
#include <linux/perf_event.h>
#include <drm/drm_device.h>

#define MAX_ENGINES 8
#define MAX_FUNCTIONS 3
#define CLASSES 5
#define ACTUAL_MHZ 900
#define REQUESTED_MHZ 1200
#define WATTS 15
#define VRAM_BYTES (12ULL << 30)
#define VRAM_USED_BYTES (1ULL << 30)

struct lab_engine {
	const char *name;
	u8 class, instance, gt;
};

struct lab_client;

struct lab_gpu {
	struct pci_dev *pci;
	struct drm_device *drm;
	bool xe, prelim, ticks_only, removed;
	u64 lump_ns;
	int gts, functions, engine_count;
	long missing;
	const struct lab_engine *engines;
	u64 born;

	raw_spinlock_t lock; /* taken with interrupts off, since perf reads in an interrupt */
	struct list_head clients;
	u64 retired[MAX_FUNCTIONS][MAX_ENGINES];
	s64 skew[MAX_ENGINES];
	struct { u64 at, busy, asleep; int forcewake; } gt[2];

	struct pmu pmu;
	atomic_t events, refusals, resumes;
	bool blocked;
	int throttled; /* 1 by its power limit, 2 by heat */
	wait_queue_head_t unblocked;

	struct kobject *folders[256];
	int folder_count;
};

extern const char *const short_class_names[CLASSES];

static inline u64 xe_ticks(u64 ns)
{
	return ns * 24 / 625; /* 38.4 MHz */
}

u64 engine_busy(struct lab_gpu *gpu, int function, int engine, u64 now);
u64 gt_asleep(struct lab_gpu *gpu, int gt, int forcewake_change);
u64 client_busy(struct lab_gpu *gpu, struct lab_client *client, int class, int *capacity);
int find_engine(struct lab_gpu *gpu, const char *name);
void wake_get(struct lab_gpu *gpu);
void wake_put(struct lab_gpu *gpu);
void touch_hardware(struct lab_gpu *gpu, bool wakes);

int lab_pmu_register(struct lab_gpu *gpu);
void lab_pmu_unregister(struct lab_gpu *gpu);
int lab_rapl_register(void);
void lab_sysfs_add(struct lab_gpu *gpu);
void lab_sysfs_remove(struct lab_gpu *gpu);
struct kobject *lab_sysfs_add_client(struct lab_gpu *gpu, struct lab_client *client, int id);
long lab_ioctl(struct file *file, unsigned int command, unsigned long argument);
