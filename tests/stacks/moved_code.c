/* Code that no ordinary mapping of a file holds: moved_code WAY [LIBRARY]. With a library it spins for good. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <time.h>
#include <unistd.h>

#define HUGE_PAGE (2 << 20)
typedef void Loop(long);
static const char COUNT_DOWN[] = "\x48\xff\xcf\x75\xfb\xc3";
extern char padded[];
/* A function in the middle of a huge page of text that holds nothing else. */
__asm__(".text\n.balign 0x200000\npadded: .skip 4096\n.type in_huge_page, @function\nin_huge_page: dec %rdi\n"
        "jnz in_huge_page\nret\n.size in_huge_page, . - in_huge_page\n.balign 0x200000\n.skip 4096");

static void run(Loop *loop, double seconds) {
    for (clock_t end = clock() + seconds * CLOCKS_PER_SEC; clock() < end;) loop(1000000);
}

static void name(const char *mode, void *code, const char *function) {
    char path[64];
    snprintf(path, sizeof path, "/tmp/perf-%d.map", getpid());
    FILE *map = fopen(path, mode);
    fprintf(map, "%lx 6 %s\n", (long)code, function);
    fclose(map);
}

int main(int count, char **words) {
    int memory = memfd_create("code", 0), is_shared = !strcmp(words[1], "memfd");
    if (ftruncate(memory, 4096)) return 1;
    Loop *code = mmap(0, 4096, 7, is_shared ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS, is_shared ? memory : -1, 0);
    memcpy(code, COUNT_DOWN, 6);
#define WAY(way) if (!strcmp(words[1], #way))
    WAY(memfd) name("w", code, "first"), run(code, 1);
    WAY(late) run(code, 2), name("w", code, "first");
    WAY(reused) name("w", code, "first"), run(code, 3), name("a", code, "second"), run(code, 3);
    WAY(rewritten) name("w", code, "first"), run(code, 3), name("w", code, "second"), run(code, 3);
    WAY(huge) {
        char *copy = memcpy(malloc(HUGE_PAGE), padded, HUGE_PAGE);
        memcpy(mmap(padded, HUGE_PAGE, 7, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0), copy, HUGE_PAGE);
        code = (Loop *)(padded + 4096);
    }
    char path[64];
    WAY(deleted) code = dlsym(dlopen(words[2], RTLD_NOW), "exported"), unlink(words[2]);
    WAY(from_memory) {
        sendfile(memory, open(words[2], O_RDONLY), 0, 1 << 20);
        snprintf(path, sizeof path, "/proc/self/fd/%d", memory);
        code = dlsym(dlopen(path, RTLD_NOW), "exported");
        close(memory);
    }
    if (count > 2) puts("ready"), fflush(stdout), run(code, 1000);
}
