// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
/* The i915, Xe and RAPL PMUs, with the real drivers' config layouts and their refusals in the real order. */
#include <linux/module.h>
#include <linux/pm_runtime.h>

#include "lab_gpu.h"

#define I915_OTHER 0x100000
enum { I915_ACTUAL, I915_REQUESTED, I915_INTERRUPTS, I915_RC6, I915_AWAKE, PRELIM_RENDER_GROUP = 7 };
enum { I915_BUSY, PRELIM_BUSY_TICKS = 8, PRELIM_TOTAL_TICKS };
enum { XE_C6 = 1, XE_ACTIVE, XE_TOTAL, XE_ACTUAL, XE_REQUESTED };
#define RAPL_GPU 4
#define BITS(config, first, last) (((config) & GENMASK_ULL(last, first)) >> (first))
#define GT(config) BITS(config, 60, 63)
#define gpu_of(event) container_of((event)->pmu, struct lab_gpu, pmu)

static struct pmu rapl;

static int engine_index(struct lab_gpu *gpu, u64 gt, u64 class, u64 instance)
{
	int i;

	for (i = 0; i < gpu->engine_count; i++)
		if (gpu->engines[i].gt == gt && gpu->engines[i].class == class && gpu->engines[i].instance == instance)
			return i;
	return -1;
}

static int i915_engine(struct lab_gpu *gpu, u64 config)
{
	int class = BITS(config, 12, 19), instance = BITS(config, 4, 11);

	return max(engine_index(gpu, 0, class, instance), engine_index(gpu, 1, class, instance));
}

static int xe_engine(struct lab_gpu *gpu, u64 config)
{
	return engine_index(gpu, GT(config), BITS(config, 20, 27), BITS(config, 12, 19));
}

/* In SR-IOV mode, the out-of-tree driver hides an engine's busy time, and leaves its ticks. */
static int sample_status(struct lab_gpu *gpu, int sample)
{
	if (sample == I915_BUSY)
		return gpu->ticks_only ? -ENODEV : 0;
	if (sample == PRELIM_BUSY_TICKS || sample == PRELIM_TOTAL_TICKS)
		return gpu->prelim ? 0 : -ENOENT;
	return sample > 2 ? -ENOENT : 0;
}

static int i915_check(struct lab_gpu *gpu, struct perf_event *event)
{
	u64 config = event->attr.config, counter = BITS(config, 0, 59) - I915_OTHER;

	if (has_branch_stack(event))
		return -EOPNOTSUPP;
	if (event->cpu != 0)
		return -EINVAL;
	if (config < I915_OTHER)
		return i915_engine(gpu, config) < 0 ? -ENODEV : sample_status(gpu, BITS(config, 0, 3));
	if (GT(config) >= gpu->gts || (counter == I915_INTERRUPTS && GT(config)))
		return -ENOENT;
	return counter <= (gpu->prelim ? 10 : I915_AWAKE) ? 0 : -ENOENT;
}

static u64 i915_value(struct lab_gpu *gpu, u64 config)
{
	u64 now = ktime_get_ns(), age = now - gpu->born;
	int engine = i915_engine(gpu, config);

	if (config < I915_OTHER && BITS(config, 0, 3) >= PRELIM_BUSY_TICKS)
		return xe_ticks(BITS(config, 0, 3) == PRELIM_BUSY_TICKS ? engine_busy(gpu, 0, engine, now) : now);
	if (config < I915_OTHER)
		return BITS(config, 0, 3) ? 0 : engine_busy(gpu, 0, engine, now) + gpu->skew[engine];
	switch (BITS(config, 0, 59) - I915_OTHER) {
	case I915_ACTUAL:
		return age * (ACTUAL_MHZ >> GT(config)) / NSEC_PER_SEC;
	case I915_REQUESTED:
		return age * REQUESTED_MHZ / NSEC_PER_SEC;
	case I915_RC6:
		return gt_asleep(gpu, GT(config), 0);
	case I915_AWAKE:
		return age - gt_asleep(gpu, 0, 0);
	}
	return 0;
}

static int xe_check(struct lab_gpu *gpu, struct perf_event *event)
{
	u64 config = event->attr.config, id = BITS(config, 0, 11), function = BITS(config, 44, 59);

	if (event->cpu < 0)
		return -EINVAL;
	if (GT(config) >= gpu->gts || id < XE_C6 || id > XE_REQUESTED)
		return -ENOENT;
	if (has_branch_stack(event))
		return -EOPNOTSUPP;
	if (id == XE_ACTIVE || id == XE_TOTAL)
		return xe_engine(gpu, config) < 0 || function > gpu->functions ? -ENOENT : 0;
	return function || BITS(config, 12, 27) ? -ENOENT : 0;
}

static u64 xe_value(struct lab_gpu *gpu, u64 config, u64 previous)
{
	u64 now = ktime_get_ns();
	int engine = xe_engine(gpu, config);

	switch (BITS(config, 0, 11)) {
	case XE_C6:
		return gt_asleep(gpu, GT(config), 0) / NSEC_PER_MSEC;
	case XE_ACTIVE:
		return xe_ticks(engine_busy(gpu, BITS(config, 44, 59), engine, now) + gpu->skew[engine]);
	case XE_TOTAL:
		return xe_ticks(now);
	case XE_ACTUAL: /* every read adds the present frequency */
		return previous + ACTUAL_MHZ;
	}
	return previous + REQUESTED_MHZ;
}

static int forcewake(struct perf_event *event)
{
	return BITS(event->attr.config, 0, 11) != XE_C6;
}

static void event_destroy(struct perf_event *event)
{
	struct lab_gpu *gpu = gpu_of(event);

	if (gpu->xe) {
		gt_asleep(gpu, GT(event->attr.config), -forcewake(event));
		wake_put(gpu);
	}
	atomic_dec(&gpu->events);
}

static int gpu_event_init(struct perf_event *event)
{
	struct lab_gpu *gpu = gpu_of(event);
	int error;

	if (event->attr.type != event->pmu->type)
		return -ENOENT;
	if (gpu->removed)
		return -ENODEV;
	error = event->attr.sample_period ? -EINVAL : gpu->xe ? xe_check(gpu, event) : i915_check(gpu, event);
	if (!error && gpu->missing >= 0 && event->attr.config == gpu->missing)
		error = -ENOENT;
	if (error) {
		atomic_inc(&gpu->refusals);
		return error;
	}
	if (gpu->xe) {
		wake_get(gpu);
		gt_asleep(gpu, GT(event->attr.config), forcewake(event));
	}
	atomic_inc(&gpu->events);
	event->destroy = event_destroy;
	return 0;
}

static int rapl_event_init(struct perf_event *event)
{
	if (event->attr.type != event->pmu->type)
		return -ENOENT;
	return event->cpu < 0 || event->attr.sample_period || event->attr.config != RAPL_GPU ? -EINVAL : 0;
}

static u64 event_value(struct perf_event *event)
{
	struct lab_gpu *gpu = gpu_of(event);
	u64 previous = local64_read(&event->hw.prev_count);

	if (event->pmu == &rapl) /* 3 W, in units of 2^-32 J */
		return (ktime_get_ns() / NSEC_PER_MSEC * 3 << 32) / MSEC_PER_SEC;
	if (gpu->removed) /* no error: a removed GPU looks idle */
		return previous;
	return gpu->xe ? xe_value(gpu, event->attr.config, previous) : i915_value(gpu, event->attr.config);
}

static void event_read(struct perf_event *event)
{
	u64 value = event_value(event);

	local64_add(value - local64_xchg(&event->hw.prev_count, value), &event->count);
}

static void event_start(struct perf_event *event, int flags)
{
	local64_set(&event->hw.prev_count, event_value(event));
}

static int event_add(struct perf_event *event, int flags)
{
	event_start(event, flags);
	return 0;
}

static void event_stop(struct perf_event *event, int flags)
{
	event_read(event);
}

struct text_file {
	struct device_attribute attribute;
	const char *text;
};

struct folder {
	struct attribute_group group;
	struct attribute *files[128];
	int count;
};

struct description {
	struct folder top, events, format;
	const struct attribute_group *groups[4];
};

static ssize_t show_text(struct device *device, struct device_attribute *attribute, char *page)
{
	return sysfs_emit(page, "%s\n", container_of(attribute, struct text_file, attribute)->text);
}

#define text(...) kasprintf(GFP_KERNEL | __GFP_NOFAIL, __VA_ARGS__)

static void add_text(struct folder *folder, const char *name, const char *content)
{
	struct text_file *file = kzalloc(sizeof(*file), GFP_KERNEL | __GFP_NOFAIL);

	*file = (struct text_file){ { { name, 0444 }, show_text }, content };
	folder->files[folder->count++] = &file->attribute.attr;
}

static void add_event(struct description *pmu, const char *name, const char *terms, const char *unit)
{
	add_text(&pmu->events, name, terms);
	if (unit)
		add_text(&pmu->events, text("%s.unit", name), unit);
}

static struct description *describe(void)
{
	struct description *pmu = kzalloc(sizeof(*pmu), GFP_KERNEL | __GFP_NOFAIL);

	pmu->top.group = (struct attribute_group){ .attrs = pmu->top.files };
	pmu->events.group = (struct attribute_group){ .name = "events", .attrs = pmu->events.files };
	pmu->format.group = (struct attribute_group){ .name = "format", .attrs = pmu->format.files };
	pmu->groups[0] = &pmu->top.group;
	pmu->groups[1] = &pmu->events.group;
	pmu->groups[2] = &pmu->format.group;
	add_text(&pmu->top, "cpumask", "0");
	return pmu;
}

static void describe_i915(struct lab_gpu *gpu, struct description *pmu)
{
	static const char *const samples[] = {
		"busy", "wait", "sema", [PRELIM_BUSY_TICKS] = "busy-ticks", "total-active-ticks",
	};
	static const char *const others[][2] = {
		{ "actual-frequency", "M" }, { "requested-frequency", "M" }, { "interrupts", NULL },
		{ "rc6-residency", "ns" }, { "software-gt-awake-time", "ns" },
	};
	u64 gt, i, sample;

	add_text(&pmu->format, "i915_eventid", "config:0-20");
	for (i = 0; i < gpu->engine_count; i++)
		for (sample = 0; sample < ARRAY_SIZE(samples); sample++) {
			const struct lab_engine *engine = &gpu->engines[i];

			if (sample_status(gpu, sample))
				continue;
			add_event(pmu, text("%s-%s", engine->name, samples[sample]),
				  text("config=0x%llx", engine->class << 12 | engine->instance << 4 | sample), "ns");
		}
	for (gt = 0; gt < gpu->gts; gt++)
		for (i = 0; i < ARRAY_SIZE(others); i++) {
			bool bare = gpu->gts == 1 || i == I915_INTERRUPTS;

			if (!(bare && gt))
				add_event(pmu, bare ? others[i][0] : text("%s-gt%llu", others[i][0], gt),
					  text("config=0x%llx", (I915_OTHER + i) | gt << 60), others[i][1]);
		}
	if (gpu->prelim)
		add_event(pmu, "render-group-busy", text("config=0x%x", I915_OTHER + PRELIM_RENDER_GROUP), "ns");
}

static void describe_xe(struct description *pmu)
{
	add_text(&pmu->format, "event", "config:0-11");
	add_text(&pmu->format, "engine_instance", "config:12-19");
	add_text(&pmu->format, "engine_class", "config:20-27");
	add_text(&pmu->format, "function", "config:44-59");
	add_text(&pmu->format, "gt", "config:60-63");
	add_event(pmu, "gt-c6-residency", "event=0x01", "ms");
	add_event(pmu, "engine-active-ticks", "event=0x02", NULL);
	add_event(pmu, "engine-total-ticks", "event=0x03", NULL);
	add_event(pmu, "gt-actual-frequency", "event=0x04", "MHz");
	add_event(pmu, "gt-requested-frequency", "event=0x05", "MHz");
}

static int publish(struct pmu *pmu, const char *name, struct description *description,
		   int (*event_init)(struct perf_event *))
{
	*pmu = (struct pmu){
		.module = THIS_MODULE, .attr_groups = description->groups, .task_ctx_nr = perf_invalid_context,
		.event_init = event_init, .add = event_add, .del = event_stop,
		.start = event_start, .stop = event_stop, .read = event_read,
	};
	return perf_pmu_register(pmu, name, -1);
}

int lab_pmu_register(struct lab_gpu *gpu)
{
	struct description *description = describe();
	char *name = text("%s_%s", gpu->xe ? "xe" : "i915", pci_name(gpu->pci));

	strreplace(name, ':', '_');
	if (gpu->xe)
		describe_xe(description);
	else
		describe_i915(gpu, description);
	return publish(&gpu->pmu, strcmp(name, "i915_0000_00_02.0") ? name : "i915", description, gpu_event_init);
}

/*
 * On these kernels perf_pmu_unregister() frees memory that open events still use, and the guest could crash.
 * So the PMU only leaves sysfs and refuses new events, which is all that a program can see of the difference.
 */
void lab_pmu_unregister(struct lab_gpu *gpu)
{
	if (gpu->pmu.dev)
		device_del(gpu->pmu.dev);
}

int lab_rapl_register(void)
{
	struct description *description = describe();

	add_text(&description->format, "event", "config:0-7");
	add_event(description, "energy-gpu", "event=0x04", "Joules");
	add_text(&description->events, "energy-gpu.scale", "2.3283064365386962890625e-10");
	return publish(&rapl, "power", description, rapl_event_init);
}
