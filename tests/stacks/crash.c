/* A library with ways to crash, and a program that calls them: crash WAY. */
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define KEEP __attribute__((noinline))
static int *volatile nowhere;
static void (*volatile no_function)(void);
static sigjmp_buf resume;

KEEP void write_to_null(void) { *nowhere = 1; }
KEEP void call_null(void) { no_function(); *nowhere = 1; }
KEEP void give_up(void) { abort(); }
KEEP void trap(void) { __builtin_trap(); }
KEEP void bad_sum(void) { raise(SIGFPE); }
KEEP void read_past_the_file(void) { *nowhere = *(char *)mmap(0, 4096, PROT_READ, MAP_SHARED, fileno(tmpfile()), 0); }
KEEP static void *in_thread(void *unused) { write_to_null(); return unused; }
KEEP static void *outlive(void *unused) { usleep(2500000); exit(7); return unused; }
static void recover(int number) { siglongjmp(resume, number); }

KEEP static void survive(int times) {
    signal(SIGSEGV, recover);
    for (volatile int done = 0; done < times; done++)
        if (!sigsetjmp(resume, 1)) write_to_null();
    signal(SIGSEGV, SIG_DFL);
}

int main(int count, char **words) {
    pthread_t thread;
    puts("ready");
    fflush(stdout);
    getchar();
#define WAY(name) if (count > 1 && !strcmp(words[1], #name))
#define CALL(name) WAY(name) name()
    CALL(write_to_null); CALL(call_null); CALL(give_up); CALL(trap); CALL(bad_sum); CALL(read_past_the_file);
    WAY(thread) { pthread_create(&thread, 0, in_thread, 0); pthread_join(thread, 0); }
    WAY(survive) survive(3);
    WAY(survive_then_abort) { survive(3); give_up(); }
    WAY(storm) { for (time_t end = time(0) + 4; time(0) < end;) { survive(50); usleep(20000); } give_up(); }
    WAY(main_leaves) { pthread_create(&thread, 0, outlive, 0); pthread_exit(0); }
    return 0;
}
