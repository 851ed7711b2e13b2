/* Stands in for the CUDA runtime, with its names, its cost for a launch, and its habit of spinning while it waits.
 * The kernels go to the file that GPU_WORK names: the lab's render node, or the list of the stand-in for NVML. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define MS 1000000LL
#define LAUNCH_NS 8000

static long long busy_until, told_until, untold_ns;
static int fd = -1, is_lab;

static long long now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000 * MS + time.tv_nsec;
}

/* Short kernels are told as a share of 20 ms or more. */
static void tell(long long start)
{
	long long span = busy_until - start, percent = (100 * untold_ns + span / 2) / span;

	if (is_lab)
		dprintf(fd, "ccs0 %lld %lld\n", percent, (percent < 100 ? span : busy_until - now()) / MS + 1);
	else
		dprintf(fd, "0 -1 %d %lld %lld %lld\n", getpid(), start, busy_until, percent);
	told_until = busy_until, untold_ns = 0;
}

void cudaInitDevice(void)
{
	fd = open(getenv("GPU_WORK"), O_WRONLY | O_APPEND);
	is_lab = !strncmp(getenv("GPU_WORK"), "/dev/", 5);
	if (fd < 0)
		abort();
}

void cudaLaunchKernel(long kernel_ns)
{
	long long time, end = now() + LAUNCH_NS;

	while ((time = now()) < end)
		;
	if (!untold_ns && time > told_until)
		told_until = time;
	busy_until = (time > busy_until ? time : busy_until) + kernel_ns;
	untold_ns += kernel_ns;
	if (busy_until - told_until >= 20 * MS)
		tell(told_until);
}

void cudaStreamSynchronize(void)
{
	while (now() < busy_until)
		;
}

void cudaMemcpyAsync(void) { cudaStreamSynchronize(); }

/* What Tensor.item() comes to. */
void item(void) __asm__("_ZN2at6native24_local_scalar_dense_cudaERKNS_6TensorE");
void item(void) { cudaMemcpyAsync(); }
