/* Writes what a sample would hold: x0 to x30, sp and pc, and then the stack. */
#include <alloca.h>
#include <unistd.h>

#define NOINLINE __attribute__((noinline, noipa))
static unsigned long sample[33 + 4096], *top;
static long count = 33;

/* A leaf: its return address is only in the link register. */
NOINLINE void snapshot(void) {
    __asm__ volatile("stp x29, x30, [%0, 232]\nmov x9, sp\nadr x10, .\nstp x9, x10, [%0, 248]" ::"r"(sample) : "x9", "x10", "memory");
    for (volatile unsigned long *word = (void *)sample[31]; word < top; word++) sample[count++] = *word;
}

NOINLINE void sized(int bytes) { volatile char *room = alloca(bytes); room[0] = 1; snapshot(); room[1] = 2; }
NOINLINE void twice(int again) { again ? twice(0) : sized(100); }

int main(int argc, char **words) {
    top = (void *)words;
    twice(1);
    return write(1, sample, 8 * count) < 0;
}
