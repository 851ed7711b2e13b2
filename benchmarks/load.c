/* load MODE SIZE: says "ready", waits for a line, and does a fixed amount of work. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define NOINLINE __attribute__((noinline, noipa))
static double size;
static pthread_barrier_t gate;
static volatile long interrupted_ns, running_ns;
volatile long watched;

/* Some hundreds of different stacks, up to 11 frames deep. */
NOINLINE void right(unsigned path, int depth);
NOINLINE void leaf(void) { for (volatile int i = 0; i < 20000; i++); }
NOINLINE void left(unsigned path, int depth) { depth ? (path & 1 ? left : right)(path >> 1, depth - 1) : leaf(); }
NOINLINE void right(unsigned path, int depth) { depth ? (path & 1 ? left : right)(path >> 1, depth - 1) : leaf(); }

static void *threads(void *unused) {
    pthread_barrier_wait(&gate);
    for (unsigned long n = 0; n < size * 100000; n++) left(n * 2654435761u >> 9, 3 + n % 5);
    return 0;
}

static void *naps(void *unused) {
    pthread_barrier_wait(&gate);
    for (unsigned long n = 0; n < size * 3000; n++) left(n, 5), usleep(1000);
    return 0;
}

static void *writes(void *unused) {
    pthread_barrier_wait(&gate);
    for (long n = 0; n < size * 50000; n++) watched = n;
    return 0;
}

static long now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000L + now.tv_nsec;
}

/* Watches the clock for ever. A jump of 2 to 300 us is an interrupt; a longer one is another task's turn. */
static void *gaps(void *unused) {
    pthread_barrier_wait(&gate);
    for (long last = now_ns(), now;; last = now) {
        long step = (now = now_ns()) - last;
        if (step < 300000 && !unused) running_ns += step, interrupted_ns += step > 2000 ? step : 0;
    }
    return 0;
}

int main(int count, char **words) {
    const char *names[] = {"threads", "naps", "writes", "gaps"};
    void *(*bodies[])(void *) = {threads, naps, writes, gaps};
    int mode = 0;
    while (strcmp(names[mode], words[1])) mode++;
    size = atof(words[2]);
    pthread_t team[2];
    pthread_barrier_init(&gate, 0, 3);
    for (long n = 0; n < 2; n++) pthread_create(&team[n], 0, bodies[mode], (void *)n);
    setlinebuf(stdout), puts("ready"), getchar();
    pthread_barrier_wait(&gate);
    while (bodies[mode] == gaps && getchar() != EOF) printf("%ld %ld\n", interrupted_ns, running_ns);
    for (int n = 0; n < 2; n++) pthread_join(team[n], 0);
    return 0;
}
