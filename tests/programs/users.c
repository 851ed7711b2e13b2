/* Changes its user and starts children as each line says, and answers each with an empty line. */
#define _GNU_SOURCE
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define WORK(name) \
    __attribute__((noinline, noipa)) static void name(long ms) { \
        for (clock_t end = clock() + ms * 1000; clock() < end;) \
            for (volatile long i = 0; i < 100000; i++) {} \
    }
WORK(earlier_work)
WORK(later_work)
WORK(child_work)

int main(int argc, char **argv) {
    char line[4200], word[16], path[4096];
    long number;
    if (argc > 1 && !strcmp(argv[1], "child")) return child_work(120), 0;
    setbuf(stdout, 0);
    for (puts("ready"); fgets(line, sizeof line, stdin); puts("")) {
        sscanf(line, "%15s %ld %4095s", word, &number, path);
        if (!strcmp(word, "earlier")) earlier_work(number);
        if (!strcmp(word, "later")) later_work(number);
        if (!strcmp(word, "become") && setresuid(number, number, number)) return 1;
        if (!strcmp(word, "effective") && seteuid(number)) return 1;
        if (!strcmp(word, "child")) { /* child UID PATH, where -1 keeps the user */
            if (!fork()) return setresuid(number, number, number) || execl(path, path, "child", NULL);
            wait(0);
        }
    }
}
