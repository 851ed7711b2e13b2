/* Preloaded into an arm64 program. On SIGPROF it writes x0 to x30, sp and pc, and stands still until it gets a byte. */
#include <signal.h>
#include <ucontext.h>
#include <unistd.h>

static void sample(int number, siginfo_t *info, void *context) {
    char go;
    if (write(1, ((ucontext_t *)context)->uc_mcontext.regs, 33 * 8) < 0 || read(0, &go, 1) != 1) _exit(0);
}

__attribute__((constructor)) static void install(void) {
    sigaction(SIGPROF, &(struct sigaction){.sa_sigaction = sample, .sa_flags = SA_SIGINFO | SA_RESTART}, 0);
}
