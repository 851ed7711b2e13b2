/* Linked into target.c's program, as a shared library or directly. */
volatile long in_library;
volatile long copied; /* the program uses it too, and so holds the live copy */
static volatile int twin;

__attribute__((constructor, noinline)) void library_start(void) { in_library = 1; }

__attribute__((noinline)) void library_write(int times) {
    for (int i = 0; i < times; i++) {
        in_library = i;
        copied = i;
        twin = i;
    }
}
