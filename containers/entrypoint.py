#!/opt/hrrd/bin/python-capable -IS
"""The image's `hrrd` command: hands the container's capabilities to hrrd, whichever user it runs as.

Docker and Kubernetes give a user other than root no capability, unless the program's file is marked with it. So this
script runs on a marked copy of the interpreter. The mark says "permitted" and not "effective", because the kernel
refuses to start a file whose effective capabilities the container lacks. What arrives is made ambient, and so
survives the exec of the ordinary interpreter, for hrrd and for its worker.

Called as `hrrd-sidecar`, it also stays behind and restarts hrrd: a pod is not ready while a container is down.
"""

import ctypes
import os
import shutil
import signal
import struct
import sys

HRRD = "/opt/hrrd/bin/hrrd"
CAPABLE_PYTHON = "/opt/hrrd/bin/python-capable"

CAP_PERFMON = 38
# DAC_READ_SEARCH, NET_ADMIN, IPC_LOCK, SYS_PTRACE, SYS_ADMIN, SYSLOG, PERFMON and CHECKPOINT_RESTORE. No runtime grants
# one of these by default, and a mark gives only what the container was granted.
USEFUL = (2, 12, 14, 19, 21, 34, CAP_PERFMON, 40)
_NEED_PERFMON = ("serve", "record", "watch", "engines", "doctor")

_VFS_CAP_REVISION_2 = 0x02000000
_LINUX_CAPABILITY_VERSION_3 = 0x20080522
_PR_SET_DUMPABLE, _PR_CAPBSET_READ, _PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE = 4, 23, 47, 2
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1, 300
_STOPPING = {signal.SIGTERM, signal.SIGINT}
_PASSED_ON = {*_STOPPING, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}

libc = ctypes.CDLL(None, use_errno=True)


def say(message: str) -> None:
    print(f"hrrd: {message}", file=sys.stderr, flush=True)


def prctl(*arguments: int) -> int:
    return int(libc.prctl(*(ctypes.c_ulong(value) for value in (*arguments, 0, 0, 0)[:5])))


def mark_interpreter() -> None:
    """What `setcap ...=p` does, for bases that lack it."""
    shutil.copy(sys.executable, CAPABLE_PYTHON)
    high, low = divmod(sum(1 << number for number in USEFUL), 1 << 32)
    os.setxattr(CAPABLE_PYTHON, "security.capability", struct.pack("<5I", _VFS_CAP_REVISION_2, low, 0, high, 0))


def pass_on_capabilities() -> set[int]:
    """Make the useful permitted capabilities ambient, and give the ones that hrrd will hold."""
    header = (ctypes.c_uint32 * 2)(_LINUX_CAPABILITY_VERSION_3, 0)
    sets = (ctypes.c_uint32 * 6)()  # effective, permitted and inheritable, for each half of the 64 bits
    libc.capget(header, sets)
    permitted = {number for number in USEFUL if (sets[1] | sets[4] << 32) >> number & 1}
    if os.geteuid() == 0:
        return permitted
    sets[2], sets[5] = sets[1], sets[4]
    libc.capset(header, sets)
    return {number for number in permitted if prctl(_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE, number) == 0}


def explain_missing_perfmon() -> str:
    if prctl(_PR_CAPBSET_READ, CAP_PERFMON) == 1:
        return (
            "the container was granted CAP_PERFMON, but it did not reach hrrd; under no-new-privileges, start hrrd "
            "directly, not through a shell or --init, from an image that kept its extended attributes"
        )
    return (
        "the container lacks CAP_PERFMON, so little can be measured; "
        "add --cap-add PERFMON (Kubernetes: securityContext.capabilities.add)"
    )


def original_environment() -> dict[bytes, bytes]:
    """For a marked program the loader removes variables such as LD_LIBRARY_PATH, by which NVML may be found."""
    prctl(_PR_SET_DUMPABLE, 1)  # or the file belongs to root
    with open("/proc/self/environ", "rb") as file:
        pairs = (entry.partition(b"=") for entry in file.read().split(b"\0"))
        return {name: value for name, _, value in pairs if name}


def keep_running(command: list[str], environment: dict[bytes, bytes]) -> int:
    """Run the command until told to stop, again and again if it ends."""
    awaited = {*_PASSED_ON, signal.SIGCHLD}
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    pause_s = _FIRST_PAUSE_S
    while True:
        started_s = os.times().elapsed
        pid = os.posix_spawn(command[0], command, environment, setsigmask=())
        stopping = False
        while (code := _exit_code(pid)) is None:
            if (number := signal.sigwait(awaited)) != signal.SIGCHLD:
                stopping |= number in _STOPPING
                os.kill(pid, number)
        if stopping:
            return 0 if code in (-signal.SIGTERM, 128 + signal.SIGINT) else code % 256  # stopped while it started
        if os.times().elapsed - started_s > _LONGEST_PAUSE_S:
            pause_s = _FIRST_PAUSE_S
        say(f"ended with {f'signal {-code}' if code < 0 else f'exit code {code}'}; starting again in {pause_s} s")
        if signal.sigtimedwait(_STOPPING, pause_s):
            return 0
        while signal.sigtimedwait(_PASSED_ON - _STOPPING, 0):  # these would end a daemon that is still starting
            pass
        pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)


def _exit_code(pid: int) -> int | None:
    """Also reaps orphans, which come here where this is PID 1."""
    while (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] == pid:
            return os.waitstatus_to_exitcode(ended[1])
    return None


def main() -> int:
    arguments = sys.argv[1:]
    if arguments == ["--mark-interpreter"]:
        mark_interpreter()
        return 0
    environment = original_environment()
    if CAP_PERFMON not in pass_on_capabilities() and arguments[:1] and arguments[0] in _NEED_PERFMON:
        say(explain_missing_perfmon())
    if os.path.basename(sys.argv[0]) == "hrrd-sidecar":
        return keep_running([HRRD, *arguments], environment)
    return os.execve(HRRD, [HRRD, *arguments], environment)


if __name__ == "__main__":
    sys.exit(main())
