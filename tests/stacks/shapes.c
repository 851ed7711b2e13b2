/* Stacks that are hard to unwind. Each mode spends its time below `outer`. Built without frame pointers. */
#define _GNU_SOURCE
#include <alloca.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define NOINLINE __attribute__((noinline, noipa))
#define MS 1000000L
#define FOR(ns) for (long end_ = now() + (ns); now() < end_;)

static long now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1000 * MS + t.tv_nsec;
}

NOINLINE void leaf(long ns) { FOR(ns) for (volatile int i = 0; i < 20000; i++); }
NOINLINE void handler(int number) { leaf(300 * MS); }
NOINLINE void interrupted(void) { signal(SIGUSR1, handler), raise(SIGUSR1); }
NOINLINE void clocks(void) { FOR(300 * MS); }
NOINLINE void deep(int depth) { volatile char room[1000]; room[0] = 0; depth ? deep(depth - 1) : leaf(300 * MS); room[1] = room[0]; }

NOINLINE void realigned(int bytes) {
    volatile char aligned[64] __attribute__((aligned(64))), *more = alloca(bytes);
    aligned[0] = more[0] = 1;
    leaf(300 * MS);
    more[1] = aligned[0];
}

#ifdef __x86_64__
/* No unwinding rules, and a frame that only a scan can cross. */
void bare(long count);
__asm__(".text\n.globl bare\n.type bare, @function\nbare: push %rbx\nsub $40, %rsp\nmovq $0, (%rsp)\nmovq $0, 8(%rsp)\n"
        "movq $0, 16(%rsp)\nmovq $0, 24(%rsp)\nmovq $0, 32(%rsp)\n"
        "1: dec %rdi\njnz 1b\nadd $40, %rsp\npop %rbx\nret\n.size bare, . - bare");
NOINLINE void assembly(void) { FOR(300 * MS) bare(1000000); }

/* No rules either, and a buffer too large to scan, with the old stack pointer below it. */
void roomy(long count);
__asm__(".text\n.globl roomy\n.type roomy, @function\nroomy: push %rbx\nmov %rsp, %rax\nsub $16384, %rsp\n"
        "and $-4096, %rsp\nmov %rax, 120(%rsp)\n1: dec %rdi\njnz 1b\nmov 120(%rsp), %rsp\npop %rbx\nret\n"
        ".size roomy, . - roomy");
/* The kernel's copy of a stack ends at the first page that was never written. */
NOINLINE void touch_stack(void) { volatile char room[24000]; for (int i = 0; i < sizeof room; i++) room[i] = 0; }
NOINLINE void buffered(void) { touch_stack(); FOR(300 * MS) roomy(1000000); }

NOINLINE void generated(void) {
    void (*code)(long) = mmap(0, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(code, "\x48\xff\xcf\x75\xfb\xc3", 6);
    char path[64];
    snprintf(path, sizeof path, "/tmp/perf-%d.map", getpid());
    FILE *map = fopen(path, "w");
    fprintf(map, "%lx 6 jitted loop\n%lx 6 half-writ", (long)code, (long)code);
    fclose(map);
    FOR(1200 * MS) code(1000000);
}
#endif

/* The sleeps make up for their own lateness, so the shares hold on a busy host. */
static long slept, began;
NOINLINE void dozing(long ns) { long start = now(); if (ns > 0) usleep(ns / 1000); slept += now() - start; }
NOINLINE void napping(void) { usleep(1); }
NOINLINE void mostly_asleep(long step_ns, long total_ns, int naps) {
    began = now();
    FOR(total_ns) {
        leaf(3 * step_ns / 10);
        for (int n = 0; n < naps; n++) napping();
        dozing((now() - began - slept) * 7 / 3 - slept);
    }
    printf("%ld\n", slept);
}

static int there[2], back[2];
static void *echo(void *unused) { for (char c; read(there[0], &c, 1) == 1 && write(back[1], &c, 1) == 1;); return 0; }
NOINLINE void ping_pong(long ns) {
    pthread_t thread;
    char c = 0;
    if (pipe(there) || pipe(back) || pthread_create(&thread, 0, echo, 0)) exit(1);
    FOR(ns) if (write(there[1], &c, 1) != 1 || read(back[0], &c, 1) != 1) exit(1);
}

NOINLINE void outer(char **words) {
    const char *mode = words[1];
    if (!strcmp(mode, "leaf")) leaf(atol(words[2]) * MS);
    if (!strcmp(mode, "interrupted")) interrupted();
    if (!strcmp(mode, "clocks")) clocks();
    if (!strcmp(mode, "realigned")) realigned(strlen(mode));
    if (!strcmp(mode, "deep")) deep(45);
    if (!strcmp(mode, "asleep")) mostly_asleep(atol(words[2]) * MS, atol(words[3]) * MS, atoi(words[4]));
    if (!strcmp(mode, "ping-pong")) ping_pong(atol(words[2]) * MS);
#ifdef __x86_64__
    if (!strcmp(mode, "assembly")) assembly();
    if (!strcmp(mode, "buffered")) buffered();
    if (!strcmp(mode, "generated")) generated();
#endif
}

int main(int count, char **words) { return outer(words), 0; }
