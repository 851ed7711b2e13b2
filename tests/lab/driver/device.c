// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
/* The PCI drivers, the DRM device and its clients. Nothing is ever freed: a guest lives for minutes. */
#include <linux/module.h>
#include <linux/pm_runtime.h>
#include <linux/seq_file.h>
#include <linux/version.h>
#include <drm/drm_drv.h>
#include <drm/drm_file.h>

#include "lab_gpu.h"

/* Each is read when a device is bound. */
static int gts = 1, functions, lump_ms;
static bool prelim, pmu = true;
static long missing = -1;
module_param(gts, int, 0644);
module_param(functions, int, 0644);
module_param(lump_ms, int, 0644);
module_param(prelim, bool, 0644);
module_param(pmu, bool, 0644);
module_param(missing, long, 0644);

const char *const short_class_names[CLASSES] = { "rcs", "bcs", "vcs", "vecs", "ccs" };
static const char *const long_class_names[CLASSES] = { "render", "copy", "video", "video-enhance", "compute" };

static const struct lab_engine i915_engines[] = {
	{ "rcs0", 0, 0 }, { "bcs0", 1, 0 }, { "vcs0", 2, 0 }, { "vcs1", 2, 1 }, { "vecs0", 3, 0 }, { "ccs0", 4, 0 },
};

/* The out-of-tree driver with two GTs stands for a card of two tiles. */
static const struct lab_engine two_tile_engines[] = {
	{ "bcs0", 1, 0, 0 }, { "bcs1", 1, 1, 1 }, { "ccs0", 4, 0, 0 }, { "ccs1", 4, 1, 1 },
};

/* Media is on a GT of its own, and instance 1 is fused off in two classes. */
static const struct lab_engine xe_engines[] = {
	{ "rcs0", 0, 0, 0 }, { "bcs0", 1, 0, 0 }, { "ccs0", 4, 0, 0 }, { "ccs2", 4, 2, 0 },
	{ "vcs0", 2, 0, 1 }, { "vcs2", 2, 2, 1 }, { "vecs0", 3, 0, 1 },
};

struct lab_job {
	u64 start, end, earlier;
	unsigned int percent;
};

struct lab_client {
	struct list_head link;
	int id;
	struct kobject *folder;
	struct lab_job jobs[MAX_FUNCTIONS][MAX_ENGINES];
};

static u64 job_busy(const struct lab_job *job, u64 now)
{
	return job->earlier + (clamp(now, job->start, job->end) - job->start) * job->percent / 100;
}

u64 engine_busy(struct lab_gpu *gpu, int function, int engine, u64 now)
{
	struct lab_client *client;
	unsigned long flags;
	u64 busy;

	raw_spin_lock_irqsave(&gpu->lock, flags);
	busy = gpu->retired[function][engine];
	list_for_each_entry(client, &gpu->clients, link)
		busy += job_busy(&client->jobs[function][engine], now);
	raw_spin_unlock_irqrestore(&gpu->lock, flags);
	return busy;
}

/* With lump_ns, the count moves only when the context is switched out: so often, and when its work ends. */
u64 client_busy(struct lab_gpu *gpu, struct lab_client *client, int class, int *capacity)
{
	u64 busy = 0, now;
	int i;

	raw_spin_lock_irq(&gpu->lock);
	now = ktime_get_ns();
	for (i = *capacity = 0; i < gpu->engine_count; i++) {
		const struct lab_job *job = &client->jobs[0][i];

		if (gpu->engines[i].class != class)
			continue;
		busy += job_busy(job, gpu->lump_ns && now < job->end ? now - (now - job->start) % gpu->lump_ns : now);
		++*capacity;
	}
	raw_spin_unlock_irq(&gpu->lock);
	return busy;
}

/* A GT sleeps whenever none of its engines is busy and nobody holds forcewake. */
u64 gt_asleep(struct lab_gpu *gpu, int gt, int forcewake_change)
{
	u64 now = ktime_get_ns(), busy = 0, asleep;
	unsigned long flags;
	s64 idle;
	int i;

	for (i = 0; i < gpu->engine_count; i++)
		if (gpu->engines[i].gt == gt)
			busy += engine_busy(gpu, 0, i, now);
	raw_spin_lock_irqsave(&gpu->lock, flags);
	idle = (now - gpu->gt[gt].at) - (busy - gpu->gt[gt].busy);
	if (idle > 0 && !gpu->gt[gt].forcewake)
		gpu->gt[gt].asleep += idle;
	gpu->gt[gt].at = now;
	gpu->gt[gt].busy = busy;
	gpu->gt[gt].forcewake += forcewake_change;
	asleep = gpu->gt[gt].asleep;
	raw_spin_unlock_irqrestore(&gpu->lock, flags);
	return asleep;
}

int find_engine(struct lab_gpu *gpu, const char *name)
{
	int i;

	for (i = 0; i < gpu->engine_count; i++)
		if (!strcmp(gpu->engines[i].name, name))
			return i;
	return -1;
}

void wake_get(struct lab_gpu *gpu)
{
	pm_runtime_get_sync(&gpu->pci->dev);
}

void wake_put(struct lab_gpu *gpu)
{
	pm_runtime_mark_last_busy(&gpu->pci->dev);
	pm_runtime_put_autosuspend(&gpu->pci->dev);
}

/* What a register access costs: it resumes the device and restarts the autosuspend timer, and it can hang. */
void touch_hardware(struct lab_gpu *gpu, bool wakes)
{
	if (wait_event_killable(gpu->unblocked, !gpu->blocked) || !wakes || gpu->removed)
		return;
	wake_get(gpu);
	wake_put(gpu);
}

static int client_open(struct drm_device *drm, struct drm_file *file)
{
	static atomic_t ids;
	struct lab_gpu *gpu = drm->dev_private;
	struct lab_client *client = kzalloc(sizeof(*client), GFP_KERNEL);

	if (!client)
		return -ENOMEM;
	client->id = atomic_inc_return(&ids);
	file->driver_priv = client;
	if (gpu->prelim)
		client->folder = lab_sysfs_add_client(gpu, client, client->id);
	raw_spin_lock_irq(&gpu->lock);
	list_add(&client->link, &gpu->clients);
	raw_spin_unlock_irq(&gpu->lock);
	wake_get(gpu);
	wake_put(gpu);
	return 0;
}

static void client_close(struct drm_device *drm, struct drm_file *file)
{
	struct lab_gpu *gpu = drm->dev_private;
	struct lab_client *client = file->driver_priv;
	int function, i;

	if (client->folder && !gpu->removed)
		kobject_del(client->folder);
	raw_spin_lock_irq(&gpu->lock);
	for (function = 0; function < MAX_FUNCTIONS; function++)
		for (i = 0; i < gpu->engine_count; i++)
			gpu->retired[function][i] += job_busy(&client->jobs[function][i], ktime_get_ns());
	list_del(&client->link);
	raw_spin_unlock_irq(&gpu->lock);
}

/* "ENGINE PERCENT MILLISECONDS [FUNCTION]" submits work, in place of this client's last on that engine. */
static ssize_t client_submit(struct file *file, const char __user *data, size_t size, loff_t *offset)
{
	struct drm_file *drm_file = file->private_data;
	struct lab_gpu *gpu = drm_file->minor->dev->dev_private;
	struct lab_client *client = drm_file->driver_priv;
	unsigned int percent, ms, function = 0;
	char text[64] = "", name[16];
	struct lab_job *job;
	int engine;
	u64 now;

	if (size >= sizeof(text) || copy_from_user(text, data, size))
		return -EINVAL;
	if (sscanf(text, "%15s %u %u %u", name, &percent, &ms, &function) < 3 || function > gpu->functions)
		return -EINVAL;
	engine = find_engine(gpu, name);
	if (engine < 0 || gpu->removed)
		return -ENODEV;
	wake_get(gpu);
	raw_spin_lock_irq(&gpu->lock);
	job = &client->jobs[function][engine];
	now = ktime_get_ns();
	*job = (struct lab_job){ now, now + (u64)ms * NSEC_PER_MSEC, job_busy(job, now), percent };
	raw_spin_unlock_irq(&gpu->lock);
	wake_put(gpu);
	return size;
}

static void client_fdinfo(struct seq_file *out, struct file *file)
{
	struct drm_file *drm_file = file->private_data;
	struct lab_gpu *gpu = drm_file->minor->dev->dev_private;
	struct lab_client *client = drm_file->driver_priv;
	const char *region = gpu->xe ? "vram0" : "system0";
	u64 busy[CLASSES], now;
	int capacity[CLASSES], i;

	if (gpu->prelim) /* the out-of-tree driver has no fdinfo */
		return;
	touch_hardware(gpu, gpu->xe);
	now = ktime_get_ns();
	for (i = 0; i < CLASSES; i++)
		busy[i] = client_busy(gpu, client, i, &capacity[i]);

	seq_printf(out, "drm-driver:\t%s\ndrm-client-id:\t%d\n", gpu->drm->driver->name, client->id);
	seq_printf(out, "drm-pdev:\t%s\n", pci_name(gpu->pci));
	seq_printf(out, "drm-total-%s:\t64 MiB\ndrm-shared-%s:\t0\n", region, region);
	seq_printf(out, "drm-resident-%s:\t49152 KiB\n", region);
	for (i = 0; i < CLASSES; i++) {
		const char *name = gpu->xe ? short_class_names[i] : long_class_names[i];

		/* These cycles tick at half the rate of the PMU's, so that mixing the two shows. */
		if (gpu->xe)
			seq_printf(out, "drm-cycles-%s:\t%llu\ndrm-total-cycles-%s:\t%llu\n",
				   name, xe_ticks(busy[i]) / 2, name, xe_ticks(now) / 2);
		else
			seq_printf(out, "drm-engine-%s:\t%llu ns\n", name, busy[i]);
		if (capacity[i] > 1)
			seq_printf(out, "drm-engine-capacity-%s:\t%d\n", name, capacity[i]);
	}
}

static const struct file_operations client_operations = {
	.owner = THIS_MODULE,
	.open = drm_open,
	.release = drm_release,
	.unlocked_ioctl = lab_ioctl,
	.write = client_submit,
	.show_fdinfo = client_fdinfo,
#ifdef FOP_UNSIGNED_OFFSET
	.fop_flags = FOP_UNSIGNED_OFFSET,
#endif
};

#if LINUX_VERSION_CODE < KERNEL_VERSION(6, 14, 0)
#define DRIVER_DATE .date = "0",
#else
#define DRIVER_DATE
#endif
#define DRM_DRIVER(driver_name) { \
	.driver_features = DRIVER_RENDER, .open = client_open, .postclose = client_close, \
	.fops = &client_operations, .name = driver_name, .desc = "lab GPU", DRIVER_DATE }

static const struct drm_driver i915_drm = DRM_DRIVER("i915"), xe_drm = DRM_DRIVER("xe");

static int runtime_suspend(struct device *device)
{
	struct lab_gpu *gpu = dev_get_drvdata(device);
	u64 now = ktime_get_ns();
	int i;

	for (i = 0; i < gpu->engine_count; i++)
		if (engine_busy(gpu, 0, i, now + NSEC_PER_MSEC) != engine_busy(gpu, 0, i, now)) {
			pm_runtime_mark_last_busy(device);
			return -EBUSY;
		}
	return 0;
}

static int runtime_resume(struct device *device)
{
	struct lab_gpu *gpu = dev_get_drvdata(device);

	atomic_inc(&gpu->resumes);
	return 0;
}

static const struct dev_pm_ops power_operations = {
	.runtime_suspend = runtime_suspend,
	.runtime_resume = runtime_resume,
};

static int probe(struct pci_dev *pci, bool xe)
{
	struct lab_gpu *gpu = kzalloc(sizeof(*gpu), GFP_KERNEL);
	int error;

	if (!gpu)
		return -ENOMEM;
	gpu->pci = pci_dev_get(pci);
	gpu->xe = xe;
	gpu->prelim = prelim;
	gpu->ticks_only = prelim && functions;
	gpu->lump_ns = (u64)lump_ms * NSEC_PER_MSEC;
	gpu->missing = missing;
	gpu->gts = xe ? 2 : clamp(gts, 1, 2);
	gpu->functions = xe ? clamp(functions, 0, MAX_FUNCTIONS - 1) : 0;
	gpu->engines = xe ? xe_engines : i915_engines;
	gpu->engine_count = xe ? ARRAY_SIZE(xe_engines) : ARRAY_SIZE(i915_engines);
	if (prelim && gpu->gts == 2) {
		gpu->engines = two_tile_engines;
		gpu->engine_count = ARRAY_SIZE(two_tile_engines);
	}
	gpu->born = gpu->gt[0].at = gpu->gt[1].at = ktime_get_ns();
	raw_spin_lock_init(&gpu->lock);
	INIT_LIST_HEAD(&gpu->clients);
	init_waitqueue_head(&gpu->unblocked);
	pci_set_drvdata(pci, gpu);

	gpu->drm = drm_dev_alloc(xe ? &xe_drm : &i915_drm, &pci->dev);
	if (IS_ERR(gpu->drm))
		return PTR_ERR(gpu->drm);
	gpu->drm->dev_private = gpu;
	/* As in the real drivers, the nodes are announced before the rest is there. */
	error = drm_dev_register(gpu->drm, 0);
	if (error)
		return error;
	lab_sysfs_add(gpu);
	if (pmu)
		WARN_ON(lab_pmu_register(gpu));
	pm_runtime_set_autosuspend_delay(&pci->dev, 1000);
	pm_runtime_use_autosuspend(&pci->dev);
	wake_put(gpu);
	return 0;
}

static int i915_probe(struct pci_dev *pci, const struct pci_device_id *id)
{
	return probe(pci, false);
}

static int xe_probe(struct pci_dev *pci, const struct pci_device_id *id)
{
	return probe(pci, true);
}

static void remove(struct pci_dev *pci)
{
	struct lab_gpu *gpu = pci_get_drvdata(pci);

	gpu->removed = true;
	gpu->blocked = false;
	wake_up_all(&gpu->unblocked);
	pm_runtime_get_noresume(&pci->dev);
	lab_pmu_unregister(gpu);
	lab_sysfs_remove(gpu);
	drm_dev_unplug(gpu->drm);
}

/* With no table of ids, a device is bound only through its driver_override. */
static struct pci_driver i915_driver = {
	.name = "i915", .probe = i915_probe, .remove = remove, .driver.pm = &power_operations,
};
static struct pci_driver xe_driver = {
	.name = "xe", .probe = xe_probe, .remove = remove, .driver.pm = &power_operations,
};

static int __init lab_init(void)
{
	return lab_rapl_register() ?: pci_register_driver(&i915_driver) ?: pci_register_driver(&xe_driver);
}
module_init(lab_init);

MODULE_DESCRIPTION("A stand-in for Intel's GPU drivers, for hrrd's tests");
MODULE_LICENSE("GPL and additional rights");
