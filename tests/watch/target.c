/* Accesses its variables a known number of times. usage: target MODE [N] */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define KEEP __attribute__((noinline, used))
#define WORKERS 4

volatile long counter;
volatile char flags[3];
volatile int table[16];
volatile short small;
__thread int per_thread;
static volatile int twin;
extern volatile long copied;
void library_write(int times);

static long rounds;
static pthread_barrier_t go;

KEEP void increment(void) { __atomic_fetch_add(&counter, 1, __ATOMIC_RELAXED); }
KEEP void reset(void) { counter = 0; }
KEEP long peek(void) { return counter; }
KEEP void set_small(void) { small = 1; }
KEEP void fill(void) {
    static volatile int fills;
    fills++;
    for (int i = 0; i < 16; i++)
        for (int n = 0; n < i; n++) table[i] = n;
    for (int i = 0; i < 3; i++)
        for (int n = 0; n <= i; n++) flags[i] = n;
}
__attribute__((constructor)) KEEP void before_main(void) { counter = 1; }

#ifdef __x86_64__
/* The trap after this store is taken at the first instruction of the next function. */
__asm__(".text\n.type ends_with_store, @function\nends_with_store: movw $1, small(%rip)\n"
        ".size ends_with_store, . - ends_with_store\n"
        ".type innocent, @function\ninnocent: ret\n.size innocent, . - innocent");
void ends_with_store(void);
#else
KEEP void ends_with_store(void) { small = 1; }
#endif

/* Worker n of 1 to 4 increments n * rounds times, and resets once. */
KEEP void *work(void *number) {
    char name[16];
    snprintf(name, sizeof name, "worker-%d", (int)(long)number);
    pthread_setname_np(pthread_self(), name);
    pthread_barrier_wait(&go);
    for (long i = 0; i < (long)number * rounds; i++) increment();
    reset();
    return NULL;
}

static void pause_for(const char *word) {
    puts(word);
    fflush(stdout);
    getchar();
}

/* With `waits`, half of the workers are started before the pause and half after it. */
static void run_workers(int waits) {
    pthread_t workers[WORKERS];
    pthread_barrier_init(&go, NULL, WORKERS);
    for (long n = 0; n < WORKERS; n++) {
        if (waits && n == WORKERS / 2) pause_for("ready");
        pthread_create(&workers[n], NULL, work, (void *)(n + 1));
    }
    for (int n = 0; n < WORKERS; n++) pthread_join(workers[n], NULL);
    for (int i = 0; i < 20; i++) peek();
}

int main(int argc, char **argv) {
    const char *mode = argv[1];
    rounds = argc > 2 ? atol(argv[2]) : 0;
    if (!strcmp(mode, "threads") || !strcmp(mode, "wait")) {
        run_workers(!strcmp(mode, "wait"));
        if (!strcmp(mode, "wait")) pause_for("done");
    } else if (!strcmp(mode, "churn")) {
        for (int i = 0; i < 500; i++) run_workers(0);
    } else if (!strcmp(mode, "burst")) {
        for (long i = 0; i < rounds; i++) increment();
    } else if (!strcmp(mode, "each")) {
        fill();
        twin = 1;
        for (int i = 0; i < 6; i++) set_small();
        ends_with_store();
        library_write(5);
        copied = 1;
        puts("ran");
        return 3;
    } else if (!strcmp(mode, "syscall")) {
        return read(open("/dev/zero", O_RDONLY), (void *)&flags[0], 1) != 1;
    } else if (!strcmp(mode, "fork-exec")) {
        reset();
        if (fork() == 0) {
            run_workers(0);
            _exit(0);
        }
        wait(NULL);
        reset();
        execl(argv[0], argv[0], "wait", argv[2], NULL);
        return 1;
    }
    return 0;
}
