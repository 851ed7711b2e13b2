/* train FD STEPS: a training loop that waits for its data loader. FD is a GPU of the lab's test driver.
   Prints the share of its time for which it gave the GPU nothing to do. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define NOINLINE __attribute__((noinline, noipa))
#define WORK(ms) for (double end_ = now_ms() + (ms); now_ms() < end_;) for (volatile int i_ = 0; i_ < 100000; i_++)
#define STEP_MS 400

static int requests[2], batches[2];

static double now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

NOINLINE void decode_images(void) { WORK(480); }
NOINLINE void augment(void) { WORK(120); }
NOINLINE void load_batch(void) { decode_images(), augment(); }
NOINLINE void log_metrics(void) { WORK(80); }
NOINLINE void synchronize(double until_ms) { if (until_ms > now_ms()) usleep((until_ms - now_ms()) * 1000); }

NOINLINE void next_batch(void) {
    char token = 0;
    if (write(requests[1], &token, 1) != 1 || read(batches[0], &token, 1) != 1) exit(1);
}

NOINLINE void train_step(int gpu) {
    dprintf(gpu, "ccs0 100 %d\n", STEP_MS);
    double until_ms = now_ms() + STEP_MS;
    log_metrics();
    synchronize(until_ms);
}

int main(int count, char **words) {
    if (count != 3 || pipe(requests) || pipe(batches)) return 2;
    int gpu = atoi(words[1]), steps = atoi(words[2]);
    double start_ms = now_ms();
    if (!fork()) {
        close(gpu), close(requests[1]), prctl(PR_SET_NAME, "loader");
        for (char token; read(requests[0], &token, 1) == 1;)
            if (load_batch(), write(batches[1], &token, 1) != 1) return 1;
        return 0;
    }
    for (int step = 0; step < steps; step++) next_batch(), train_step(gpu);
    printf("%.3f\n", 1 - steps * STEP_MS / (now_ms() - start_ms));
    close(requests[1]);
    return wait(0) < 0;
}
