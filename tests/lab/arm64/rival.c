/* Runs for as long in before() as in after(), and between them takes the PMU's counters, as PAPI would.
 *
 *     rival SECONDS_EACH [COUNTERS [pinned]]
 */
#include <linux/perf_event.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define PERIOD_S (1.0 / 99)

static double cpu_seconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
	return now.tv_sec + now.tv_nsec / 1e9;
}

/* A guest's clocks run on while its CPU waits for one of the host's. Such a pause yields one sample however long it
 * is, so here it counts for one sampling period at most. */
static inline __attribute__((always_inline)) void spin(double seconds)
{
	for (double last = cpu_seconds(), now; seconds > 0; last = now) {
		for (volatile int i = 0; i < 100000; i++)
			;
		now = cpu_seconds();
		seconds -= now - last < PERIOD_S ? now - last : PERIOD_S;
	}
}

__attribute__((noipa)) void before(double seconds)
{
	spin(seconds);
}

__attribute__((noipa)) void after(double seconds)
{
	spin(seconds);
}

static void take_counters(int count, int pinned)
{
	struct perf_event_attr attr = {
		.size = sizeof(attr),
		.type = PERF_TYPE_HARDWARE,
		.config = PERF_COUNT_HW_CPU_CYCLES,
		.pinned = pinned,
	};

	while (count--) {
		if (syscall(SYS_perf_event_open, &attr, 0, -1, -1, 0) < 0) {
			perror("perf_event_open");
			exit(1);
		}
	}
}

int main(int argc, char **argv)
{
	if (argc < 2)
		return 2;
	before(atof(argv[1]));
	take_counters(argc > 2 ? atoi(argv[2]) : 0, argc > 3 && !strcmp(argv[3], "pinned"));
	after(atof(argv[1]));
	return 0;
}
