/* Ways in which one process can make a profiler's life hard: abuse MODE N [ARGUMENT]. Each goes on until it is killed. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define PAGE 4096L
#define CODE (PROT_READ | PROT_EXEC)

static char **arguments;
static long n;

static double seconds(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void ready(void) {
    puts("ready");
    fflush(stdout);
}

/* Holds the caller to `rate` calls a second. */
static void pace(double rate) {
    static double start, calls;
    start = start ? start : seconds(CLOCK_MONOTONIC);
    while (++calls > rate * (seconds(CLOCK_MONOTONIC) - start) && calls--) usleep(2000);
}

/* Writes a function that spins for as many turns as its argument says. */
static size_t write_spinner(void *at) {
#ifdef __x86_64__
    static const unsigned char code[] = {0x83, 0xef, 0x01, 0x7f, 0xfb, 0xc3}; /* sub $1,%edi; jg; ret */
#else
    static const unsigned code[] = {0x71000400, 0x54ffffec, 0xd65f03c0}; /* subs w0,w0,1; b.gt; ret */
#endif
    memcpy(at, code, sizeof code);
    __builtin___clear_cache(at, (char *)at + sizeof code);
    return sizeof code;
}

static void run_code(void *code) { ((void (*)(int))code)(200000); }

static int plugin(void) {
    char code[16];
    int fd = memfd_create("plugin", 0);
    return write(fd, code, write_spinner(code)) > 0 ? fd : -1;
}

__attribute__((noinline)) void steady_work(void) {
    for (volatile int i = 0; i < 200000; i++);
}

/* Uses N percent of a CPU. */
static void steady(void) {
    for (double start = seconds(CLOCK_MONOTONIC);;)
        if (seconds(CLOCK_PROCESS_CPUTIME_ID) < n / 100.0 * (seconds(CLOCK_MONOTONIC) - start)) steady_work();
        else usleep(10000);
}

/* Maps and unmaps N pages of code, each at a new address, and then swaps two files at one address N/6000 times a second. */
static void mappings(void) {
    char *base = mmap(0, 2 * PAGE * (n + 1), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    int files[] = {plugin(), plugin()};
    munmap(base, 2 * PAGE * (n + 1));
    for (long i = 1; i <= n; i++) {
        munmap(mmap(base + 2 * PAGE * i, PAGE, CODE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0), PAGE);
        pace(n / 5.0);
    }
    for (long i = 0;; i++) {
        mmap(base, PAGE, CODE, MAP_PRIVATE | MAP_FIXED, files[i % 2], 0);
        for (double end = seconds(CLOCK_MONOTONIC) + 6000.0 / n; seconds(CLOCK_MONOTONIC) < end;) run_code(base);
    }
}

/* Makes a page writable and then executable, N times a second. */
static void flip(void) {
    void *page = mmap(0, PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (;; pace(n)) mprotect(page, PAGE, PROT_READ | PROT_WRITE), mprotect(page, PAGE, CODE);
}

/* Swaps two files at one address, N times a second. */
static void swap(void) {
    int files[] = {plugin(), plugin()};
    void *page = mmap(0, PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (long i = 0;; pace(n)) mmap(page, PAGE, CODE, MAP_PRIVATE | MAP_FIXED, files[i++ % 2], 0);
}

/* Runs generated code for 2% of the time, with a perf map of N lines. */
static void perf_map(void) {
    char path[32], *code = mmap(0, PAGE, CODE | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    snprintf(path, sizeof path, "/tmp/perf-%d.map", getpid());
    FILE *map = fopen(path, "w");
    for (long i = 0; i < n; i++) fprintf(map, "%lx 40 some_compiled_method_%ld\n", (1L << 32) + 64 * (i % 200000), i);
    fprintf(map, "%lx %zx running\n", (long)code, write_spinner(code));
    fclose(map);
    for (double start = seconds(CLOCK_MONOTONIC), used = seconds(CLOCK_PROCESS_CPUTIME_ID);;)
        if (seconds(CLOCK_PROCESS_CPUTIME_ID) - used < 0.02 * (seconds(CLOCK_MONOTONIC) - start)) run_code(code);
        else usleep(20000);
}

static volatile long sink;

__attribute__((noinline)) static void descend(int depth) {
    if (!depth) steady_work();
    else if (rand() % 2) descend(depth - 1), sink++;
    else descend(depth - 1), sink--;
}

/* In N processes, stacks of 120 frames that never repeat. Each sleeps for ARGUMENT microseconds between two. */
static void stacks(void) {
    for (long i = 1; i < n && fork(); i++);
    prctl(PR_SET_PDEATHSIG, 9);
    for (srand(getpid());; usleep(atol(arguments[3]))) descend(120);
}

/* In N processes, a new name and title twice a second. ARGUMENT is the room for the title. */
static void titles(void) {
    char name[16];
    for (long i = 1; i < n && fork(); i++);
    prctl(PR_SET_PDEATHSIG, 9);
    prctl(PR_GET_NAME, name);
    for (int i = 0;; i++, usleep(500000)) {
        snprintf(name + 10, 6, "%05d", i % 100000 & 0xffff);
        memcpy(arguments[3], name + 10, 5);
        prctl(PR_SET_NAME, name);
    }
}

static void *sleep_for_ever(void *unused) {
    while (pause());
    return unused;
}

/* Starts N threads that do nothing. */
static void threads(void) {
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 1 << 17);
    for (long i = 0; i < n; i++) pthread_create(&thread, &attributes, sleep_for_ever, 0);
    n = 5;
    steady();
}

/* Starts N short children a second. */
static void forks(void) {
    for (;; pace(n))
        if (fork()) wait(0);
        else _exit(0);
}

static void *store(void *page) {
    *(volatile char *)page = 1;
    return 0;
}

/* Writes to a mapping of the file ARGUMENT and changes its rights. On a frozen filesystem, that holds the mmap lock for good. */
static void hold_lock(int fd) {
    pthread_t thread;
    void *page = mmap(0, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    pthread_create(&thread, 0, store, page);
    for (int rights = 0;; usleep(1000)) mprotect(page, PAGE, PROT_WRITE | (rights ^= PROT_READ));
}

/* It starts once it has been given a line. */
int main(int count, char **words) {
    static const struct {
        const char *name;
        void (*run)(void);
    } modes[] = {{"steady", steady}, {"mappings", mappings}, {"flip", flip},     {"swap", swap},   {"perf-map", perf_map},
                 {"stacks", stacks}, {"titles", titles},     {"threads", threads}, {"forks", forks}};
    int is_lock = !strcmp(words[1], "lock"), fd = is_lock ? open(words[3], O_RDWR) : -1;
    arguments = words, n = atol(words[2]);
    ready();
    getchar();
    if (is_lock) hold_lock(fd);
    for (size_t i = 0; i < sizeof modes / sizeof *modes; i++)
        if (!strcmp(words[1], modes[i].name)) modes[i].run();
    return 2;
}
