/* Runs for as long in before() as in after(), and between them takes the PMU's counters, as PAPI would.
 *
 *     rival PERIODS_EACH [COUNTERS [pinned]]
 *
 * A guest's clocks run on while it waits for a CPU of the host, and its timers then skip periods. So time is measured
 * in the samples that a task-clock event of the program's own takes, at hrrd's default rate.
 */
#include <err.h>
#include <linux/perf_event.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#define FREQUENCY_HZ 99

static volatile struct perf_event_mmap_page *ring;

static int open_event(struct perf_event_attr attr)
{
	attr.size = sizeof(attr);
	int fd = syscall(SYS_perf_event_open, &attr, 0, -1, -1, 0);

	if (fd < 0)
		err(1, "perf_event_open");
	return fd;
}

static void start_clock(void)
{
	int fd = open_event((struct perf_event_attr){
		.type = PERF_TYPE_SOFTWARE,
		.config = PERF_COUNT_SW_TASK_CLOCK,
		.sample_period = 1000000000 / FREQUENCY_HZ,
	});

	ring = mmap(NULL, 2 * getpagesize(), PROT_READ, MAP_SHARED, fd, 0);
	if (ring == MAP_FAILED)
		err(1, "mmap");
}

static inline __attribute__((always_inline)) void spin(int periods)
{
	/* Each sample is a bare header, and a read-only ring is overwritten when it is full. */
	__u64 end = ring->data_head + periods * sizeof(struct perf_event_header);

	while (ring->data_head < end)
		;
}

__attribute__((noipa)) void before(int periods)
{
	spin(periods);
}

__attribute__((noipa)) void after(int periods)
{
	spin(periods);
}

int main(int argc, char **argv)
{
	if (argc < 2)
		errx(2, "usage: rival PERIODS_EACH [COUNTERS [pinned]]");
	struct perf_event_attr cycles = {
		.type = PERF_TYPE_HARDWARE,
		.config = PERF_COUNT_HW_CPU_CYCLES,
		.pinned = argc > 3 && !strcmp(argv[3], "pinned"),
	};

	setpriority(PRIO_PROCESS, 0, 19);
	start_clock();
	before(atoi(argv[1]));
	for (int left = argc > 2 ? atoi(argv[2]) : 0; left > 0; left--)
		open_event(cycles);
	after(atoi(argv[1]));
	return 0;
}
