// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
/* The sysfs files of i915 and Xe, and lab/control, through which a test injects faults and sees what was done. */
#include <drm/drm_file.h>

#include "lab_gpu.h"

enum quantity { ZERO, ACTUAL, REQUESTED, ASLEEP_MS, THROTTLED, POWER_LIMITED, HOT, ENERGY_UJ, CONTROL, CLIENT_BUSY, CLIENT_PID };

struct lab_file {
	struct kobj_attribute attribute;
	struct lab_gpu *gpu;
	enum quantity quantity;
	int gt; /* of a client's file: its class of engines, or its pid */
	struct lab_client *client;
};

static ssize_t show(struct kobject *folder, struct kobj_attribute *attribute, char *page)
{
	struct lab_file *file = container_of(attribute, struct lab_file, attribute);
	struct lab_gpu *gpu = file->gpu;
	u64 value = 0;
	int capacity;

	if (file->quantity == CLIENT_BUSY)
		return sysfs_emit(page, "%llu\n", client_busy(gpu, file->client, file->gt, &capacity));
	if (file->quantity == CLIENT_PID)
		return sysfs_emit(page, "%d\n", file->gt);
	if (file->quantity == CONTROL)
		return sysfs_emit(page, "{\"events\": %d, \"refusals\": %d, \"resumes\": %d}\n", atomic_read(&gpu->events),
				  atomic_read(&gpu->refusals), atomic_read(&gpu->resumes));
	touch_hardware(gpu, true);
	if (file->quantity == ACTUAL)
		value = ACTUAL_MHZ >> file->gt;
	else if (file->quantity == REQUESTED)
		value = REQUESTED_MHZ;
	else if (file->quantity == ASLEEP_MS)
		value = gt_asleep(gpu, file->gt, 0) / NSEC_PER_MSEC;
	else if (file->quantity == THROTTLED)
		value = gpu->throttled != 0;
	else if (file->quantity == POWER_LIMITED)
		value = gpu->throttled == 1;
	else if (file->quantity == HOT)
		value = gpu->throttled == 2;
	else if (file->quantity == ENERGY_UJ)
		value = (ktime_get_ns() - gpu->born) * WATTS / NSEC_PER_USEC;
	return sysfs_emit(page, "%llu\n", value);
}

/* "block 0|1", "throttle 0|1|2", or "ENGINE NANOSECONDS" to offset that engine's count in the PMU. */
static ssize_t control(struct kobject *folder, struct kobj_attribute *attribute, const char *text, size_t size)
{
	struct lab_gpu *gpu = container_of(attribute, struct lab_file, attribute)->gpu;
	char name[16];
	s64 value;

	if (sscanf(text, "%15s %lld", name, &value) != 2)
		return -EINVAL;
	if (!strcmp(name, "block"))
		gpu->blocked = value;
	else if (!strcmp(name, "throttle"))
		gpu->throttled = value;
	else if (find_engine(gpu, name) >= 0)
		gpu->skew[find_engine(gpu, name)] = value;
	else
		return -EINVAL;
	wake_up_all(&gpu->unblocked);
	return size;
}

static struct kobject *folder(struct lab_gpu *gpu, struct kobject *parent, const char *name)
{
	int i;

	for (i = 0; i < gpu->folder_count; i++)
		if (gpu->folders[i]->parent == parent && !strcmp(kobject_name(gpu->folders[i]), name))
			return gpu->folders[i];
	return gpu->folders[gpu->folder_count++] = kobject_create_and_add(name, parent);
}

static __printf(5, 6) struct lab_file *add(struct lab_gpu *gpu, struct kobject *parent, enum quantity quantity, int gt,
					   const char *format, ...)
{
	struct lab_file *file = kzalloc(sizeof(*file), GFP_KERNEL | __GFP_NOFAIL);
	va_list arguments;
	char *path;

	va_start(arguments, format);
	path = kvasprintf(GFP_KERNEL | __GFP_NOFAIL, format, arguments);
	va_end(arguments);
	while (strchr(path, '/'))
		parent = folder(gpu, parent, strsep(&path, "/"));
	*file = (struct lab_file){ { { path, quantity == CONTROL ? 0644 : 0444 }, show, control }, gpu, quantity, gt };
	WARN_ON(sysfs_create_file(parent, &file->attribute.attr));
	return file;
}

struct kobject *lab_sysfs_add_client(struct lab_gpu *gpu, struct lab_client *client, int id)
{
	struct kobject *clients = folder(gpu, &gpu->drm->primary->kdev->kobj, "clients");
	struct kobject *own = kobject_create_and_add(kasprintf(GFP_KERNEL | __GFP_NOFAIL, "%d", id), clients);
	int class, capacity;

	for (class = 0; class < CLASSES; class++) {
		client_busy(gpu, client, class, &capacity);
		if (capacity)
			add(gpu, own, CLIENT_BUSY, class, "busy/%d", class)->client = client;
	}
	add(gpu, own, CLIENT_PID, task_tgid_nr(current), "pid");
	return own;
}

static void add_i915(struct lab_gpu *gpu, struct kobject *card)
{
	int i;

	if (gpu->prelim)
		folder(gpu, card, "clients");
	for (i = 0; i < gpu->engine_count; i++)
		add(gpu, card, ZERO, 0, "engine/%s/heartbeat_interval_ms", gpu->engines[i].name);
	for (i = 0; i < gpu->gts; i++) {
		add(gpu, card, ACTUAL, i, "gt/gt%d/rps_act_freq_mhz", i);
		add(gpu, card, REQUESTED, i, "gt/gt%d/punit_req_freq_mhz", i);
		add(gpu, card, ASLEEP_MS, i, "gt/gt%d/rc6_residency_ms", i);
		add(gpu, card, THROTTLED, i, "gt/gt%d/throttle_reason_status", i);
		add(gpu, card, POWER_LIMITED, i, "gt/gt%d/throttle_reason_pl1", i);
		add(gpu, card, HOT, i, "gt/gt%d/throttle_reason_thermal", i);
	}
}

static void add_xe(struct lab_gpu *gpu, struct kobject *device)
{
	int i;

	for (i = 0; i < gpu->engine_count; i++)
		if (gpu->engines[i].instance == 0)
			add(gpu, device, ZERO, 0, "tile0/gt%d/engines/%s/job_timeout_max", gpu->engines[i].gt,
			    short_class_names[gpu->engines[i].class]);
	for (i = 0; i < gpu->gts; i++) {
		add(gpu, device, ACTUAL, i, "tile0/gt%d/freq0/act_freq", i);
		add(gpu, device, REQUESTED, i, "tile0/gt%d/freq0/cur_freq", i);
		add(gpu, device, ASLEEP_MS, i, "tile0/gt%d/gtidle/idle_residency_ms", i);
		add(gpu, device, THROTTLED, i, "tile0/gt%d/freq0/throttle/status", i);
		add(gpu, device, POWER_LIMITED, i, "tile0/gt%d/freq0/throttle/reason_pl1", i);
		add(gpu, device, HOT, i, "tile0/gt%d/freq0/throttle/reason_thermal", i);
	}
}

/* The emulated card has no SR-IOV, so the cards on buses 1 and 2 stand for its virtual functions. */
static const char *const function_links[] = { "virtfn0", "virtfn1" };

void lab_sysfs_add(struct lab_gpu *gpu)
{
	struct kobject *device = &gpu->pci->dev.kobj;
	int i;

	add(gpu, device, CONTROL, 0, "lab/control");
	if (gpu->pci->bus->number) /* only discrete cards have hwmon */
		add(gpu, device, ENERGY_UJ, 0, "hwmon/hwmon0/energy1_input");
	if (gpu->xe)
		add_xe(gpu, device);
	else
		add_i915(gpu, &gpu->drm->primary->kdev->kobj);
	for (i = 0; i < gpu->functions; i++)
		WARN_ON(sysfs_create_link(device, &pci_get_domain_bus_and_slot(0, i + 1, 0)->dev.kobj, function_links[i]));
}

void lab_sysfs_remove(struct lab_gpu *gpu)
{
	int i;

	for (i = 0; i < gpu->functions; i++)
		sysfs_remove_link(&gpu->pci->dev.kobj, function_links[i]);
	while (gpu->folder_count)
		kobject_del(gpu->folders[--gpu->folder_count]);
}
