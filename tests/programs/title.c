/* Takes a title as setproctitle does: it moves the environment, and overwrites the old place.
 * It does so at once if it has an argument, and else at its first line of input. Later lines are variables to set. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>

extern char **environ;

static void take_title(char **argv) {
    char *end = argv[0];
    for (char **entry = environ; *entry; entry++) {
        end = *entry + strlen(*entry);
        *entry = strdup(*entry);
    }
    memset(argv[0], 0, end - argv[0]);
    strcpy(argv[0], "worker a=b");
    prctl(PR_SET_NAME, "titled");
}

int main(int argc, char **argv) {
    int has_title = argc > 1;
    if (has_title) take_title(argv);
    char line[1000];
    while (puts("ready"), fflush(stdout), fgets(line, sizeof line, stdin)) {
        line[strcspn(line, "\n")] = 0;
        if (!has_title++) take_title(argv);
        if (!strcmp(line, "clear")) clearenv();
        else if (*line) putenv(strdup(line));
    }
}
