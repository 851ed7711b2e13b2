/* Workloads with known behaviour. Each prints what the kernel says that it used, as lines of JSON. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define NOINLINE __attribute__((noinline, noipa))
#define MS 1000000L
/* A macro, so that the time is spent in the function that uses it. */
#define COUNT(n) for (volatile long i_ = 0; i_ < (n); i_++)
#define BURN(ns) for (long end_ = cpu_ns() + (ns); cpu_ns() < end_;) COUNT(100000)

static char **arguments;
static long argument(int at, long otherwise) { return arguments[at] ? atol(arguments[at]) : otherwise; }

static long cpu_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1000 * MS + now.tv_nsec;
}

static void print_usage(int who, long tid) {
    struct rusage u;
    getrusage(who, &u);
    long cpu = (u.ru_utime.tv_sec + u.ru_stime.tv_sec) * 1000 * MS + (u.ru_utime.tv_usec + u.ru_stime.tv_usec) * 1000;
    printf("{\"tid\": %ld, \"task-clock\": %ld, \"page-faults\": %ld, \"context-switches\": %ld}\n", tid,
           who == RUSAGE_THREAD ? cpu_ns() : cpu, u.ru_minflt + u.ru_majflt, u.ru_nvcsw + u.ru_nivcsw);
}

static void ready(void) { puts("ready"); }
static void await_line(void) { for (int c = 0; c != '\n' && c != EOF;) c = getchar(); }

NOINLINE void hot(long ns) { BURN(ns); }
NOINLINE void warm(long ns) { BURN(ns); }
NOINLINE void cool(long ns) { BURN(ns); }
NOINLINE void recurse(int depth, long ns) { if (depth) recurse(depth - 1, ns); else hot(ns); }
NOINLINE void computing(long count) { COUNT(count); }

NOINLINE void faulting(long pages) {
    char *memory = mmap(0, pages * 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    madvise(memory, pages * 4096, MADV_NOHUGEPAGE);
    for (long page = 0; page < pages; page++) ((volatile char *)memory)[page * 4096] = 1;
    munmap(memory, pages * 4096);
}

static void *worker(void *number) {
    long n = (long)number;
    char name[16];
    snprintf(name, sizeof name, "worker-%d", (int)n % 1000);
    prctl(PR_SET_NAME, name);
    for (int round = 0; round < 100; round++) {
        hot(n * argument(2, 200) * MS / 100);
        faulting(n * 30);
        usleep(100);
        usleep(100);
    }
    print_usage(RUSAGE_THREAD, gettid());
    return 0;
}

static void run_threads(long count, void *(*body)(void *)) {
    pthread_t *threads = calloc(count, sizeof *threads);
    for (long n = 0; n < count; n++) pthread_create(&threads[n], 0, body, (void *)(n + 1));
    for (long n = 0; n < count; n++) pthread_join(threads[n], 0);
}

static pthread_rwlock_t gate = PTHREAD_RWLOCK_INITIALIZER;
static volatile int breeding = 1;

static void *gated(void *unused) {
    pthread_rwlock_rdlock(&gate);
    pthread_rwlock_unlock(&gate);
    faulting(argument(3, 200));
    return 0;
}

static void *breeder(void *unused) {
    pthread_t threads[400];
    int count = 0;
    for (; breeding && count < 400; usleep(argument(2, 2000))) pthread_create(&threads[count++], 0, gated, 0);
    while (count) pthread_join(threads[--count], 0);
    return 0;
}

static void *breeders(void *unused) { run_threads(2, breeder); return 0; }
static void *crowd(void *unused) { run_threads(argument(2, 100), gated); return 0; }
static void *volatile kept;
static void *toil(void *unused) { for (;; usleep(4000)) hot(MS); return 0; }
static void *late(void *unused) {
    puts("born"), await_line();
    faulting(argument(2, 200));
    puts("faulted"), await_line();
    return 0;
}
static void *outlive(void *unused) { await_line(); hot(argument(2, 500) * MS); exit(0); }
static void *exec_spin(void *unused) {
    warm(300 * MS);
    execl("/proc/self/exe", "spin", "spin", "300", NULL);
    return 0;
}

static int there[2], back[2];
NOINLINE void volley(int out, int in) {
    char token = 0;
    if ((out >= 0 && write(out, &token, 1) != 1) || read(in, &token, 1) != 1) exit(1);
}
static void *player(void *number) {
    if ((long)number == 2) for (int out = -1;; out = back[1]) volley(out, there[0]);
    ready();
    for (long count; scanf("%ld", &count) == 1; print_usage(RUSAGE_SELF, 0))
        while (count--) volley(there[1], back[0]);
    exit(0);
}

int main(int count, char **words) {
    arguments = calloc(count + 4, sizeof *words);
    memcpy(arguments, words, count * sizeof *words);
    setlinebuf(stdout);
    const char *mode = count > 1 ? words[1] : "spin";
    pthread_t thread;
    if (getenv("WORKLOAD_DEEP")) memset(kept = alloca(40000), 1, 40000);
    if (getenv("WORKLOAD_NAME")) prctl(PR_SET_NAME, getenv("WORKLOAD_NAME"));

    if (!strcmp(mode, "spin")) { /* spin MS */
        hot(argument(2, 300) * MS);
    } else if (!strcmp(mode, "forever")) { /* forever SLEEP_US: a millisecond of work, then a sleep */
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        for (ready();; usleep(argument(2, 0))) hot(MS);
    } else if (!strcmp(mode, "volleys")) { /* for each number that comes, two threads on one CPU trade so many bytes */
        cpu_set_t one = {0};
        CPU_SET(sched_getcpu(), &one);
        sched_setaffinity(0, sizeof one, &one);
        if (pipe(there) || pipe(back)) return 1;
        run_threads(2, player);
    } else if (!strcmp(mode, "shares")) { /* shares MS: 60%, 30% and 10% */
        long ns = argument(2, 1000) * MS / 10;
        recurse(5, 6 * ns), warm(3 * ns), cool(ns);
    } else if (!strcmp(mode, "threads")) { /* threads MS: the nth of three works n times as much */
        run_threads(3, worker);
        print_usage(RUSAGE_SELF, 0);
    } else if (!strcmp(mode, "alternate")) { /* alternate MS: about 100 us in each function in turn */
        long start = cpu_ns();
        computing(1000000);
        long steps = 1000000 * 100000L / (cpu_ns() - start);
        start = cpu_ns();
        faulting(1000);
        long pages = 1 + 1000 * 100000L / (cpu_ns() - start);
        for (long end = cpu_ns() + argument(2, 1000) * MS; cpu_ns() < end;) faulting(pages), computing(steps);
    } else if (!strcmp(mode, "breed") || !strcmp(mode, "crowd")) {
        /* breed SLEEP_US PAGES: threads are born until a line comes. crowd THREADS PAGES: all exist at once.
           Each thread then takes PAGES faults. */
        pthread_rwlock_wrlock(&gate);
        pthread_create(&thread, 0, !strcmp(mode, "breed") ? breeders : crowd, 0);
        ready(), await_line();
        breeding = 0;
        pthread_rwlock_unlock(&gate);
        pthread_join(thread, 0);
    } else if (!strcmp(mode, "late")) { /* late PAGES: a line each for a thread to be born, to fault and to end */
        ready(), await_line();
        run_threads(1, late);
        puts("joined"), await_line();
    } else if (!strcmp(mode, "leaderless")) { /* the main thread exits; after a line, another works on */
        pthread_create(&thread, 0, outlive, 0);
        ready();
        pthread_exit(0);
    } else if (!strcmp(mode, "exec-from-thread")) {
        pthread_create(&thread, 0, exec_spin, 0);
        pause();
    } else if (!strcmp(mode, "forks")) { /* forks N MS AT_ONCE: after a line, children that do not exec */
        ready(), await_line();
        for (long n = 0; n < argument(2, 1); n++) {
            if (!fork()) cool(argument(3, 100) * MS), _exit(0);
            if (n + 1 >= argument(4, 1)) wait(0);
        }
        while (wait(0) > 0) continue;
        print_usage(RUSAGE_CHILDREN, 0);
        await_line();
    } else if (!strcmp(mode, "obey")) { /* works as many milliseconds as each line says, and then answers */
        char line[32];
        for (ready(); fgets(line, sizeof line, stdin); print_usage(RUSAGE_SELF, 0)) hot(atol(line) * MS);
    } else if (!strcmp(mode, "grow")) { /* grow MIB SLEEP_US: after a line, takes so much more memory at each step */
        long bytes = argument(2, 4) << 20;
        for (ready(), await_line();; usleep(argument(3, 200000))) memset(kept = malloc(bytes), 1, bytes);
    } else if (!strcmp(mode, "rename")) { /* works on and off, and takes each line as its name */
        char line[32];
        pthread_create(&thread, 0, toil, 0);
        for (ready(); fgets(line, sizeof line, stdin);) prctl(PR_SET_NAME, strtok(line, "\n"));
    } else {
        return 2;
    }
    return 0;
}
