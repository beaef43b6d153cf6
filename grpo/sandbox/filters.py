"""Says which system calls confined code may make. Any call that is not named here fails, as if the kernel lacked it.

Landlock decides which files may be opened. These filters close what it leaves open, on every kernel that has it.
"""

import errno
import mmap
import os
import socket

import landlockpy
import seccompy
from seccompy import Action, ArgCmp, CmpOp, Filter, FilterFlag

# The C library makes this call first in each new thread and fork, so the warden hears of them.
# A question about `clone` itself would fail when a signal arrives meanwhile, and `sh` gives up on that.
BIRTH = "set_robust_list"
SIGNALS = ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo")
METADATA = ("chmod", "fchmod", "fchmodat", "utimensat")

_FILES = """
    read write readv writev pread64 pwrite64 preadv pwritev preadv2 pwritev2 lseek sendfile copy_file_range splice tee
    open openat creat close close_range dup dup2 dup3 fcntl ioctl flock fsync fdatasync ftruncate fadvise64 umask
    stat fstat lstat newfstatat statx statfs fstatfs access faccessat faccessat2 readlink readlinkat getdents getdents64
    getxattr lgetxattr fgetxattr listxattr llistxattr flistxattr getcwd chdir fchdir mkdir mkdirat rmdir mknod mknodat
    rename renameat renameat2 link linkat symlink symlinkat unlink unlinkat
"""
_MEMORY = "brk mmap munmap mremap mprotect madvise msync mincore membarrier get_mempolicy pkey_alloc pkey_mprotect"
_WAITING = """
    pipe pipe2 poll ppoll select pselect6 epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait epoll_pwait2
    eventfd eventfd2 futex futex_waitv pause nanosleep clock_nanosleep sched_yield restart_syscall wait4 waitid
    alarm getitimer setitimer timer_create timer_settime timer_gettime timer_getoverrun timer_delete
    timerfd_create timerfd_settime timerfd_gettime signalfd signalfd4
    rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending rt_sigtimedwait rt_sigsuspend sigaltstack
"""
_ITSELF = """
    execve execveat exit exit_group arch_prctl prctl rseq set_tid_address getrandom uname sysinfo times getrusage
    time gettimeofday clock_gettime clock_getres getpid gettid getppid getpgrp getpgid getsid getcpu capget
    getuid geteuid getresuid getgid getegid getresgid getgroups setuid setresuid setgid setresgid
    getrlimit setrlimit getpriority sched_getaffinity sched_getparam sched_getscheduler
    sched_get_priority_max sched_get_priority_min
"""
_OPEN_SOCKETS = "sendto recvfrom sendmsg recvmsg shutdown getsockname getpeername getsockopt setsockopt"
_FOR_ALL = " ".join([_FILES, _MEMORY, _WAITING, _ITSELF, _OPEN_SOCKETS]).split()
_FOR_USERS_CODE = f"""
    socket socketpair connect bind listen accept accept4 sendmmsg recvmmsg
    clone fork vfork setsid setpgid pidfd_open {BIRTH} get_robust_list
    memfd_create fallocate readahead sync_file_range syncfs mlock munlock mbind set_mempolicy
    inotify_init inotify_init1 inotify_add_watch inotify_rm_watch
    landlock_create_ruleset landlock_add_rule landlock_restrict_self seccomp
""".split()

_CLONE_THREAD = 0x10000
_CLONE_NAMESPACES = 0x7E020000
_LOW_HALF = 0xFFFFFFFF  # the kernel ignores the rest of an `int`, so a comparison must too
# These have the kernel signal another process, or change a file that is open only for reading.
_FCNTLS = {"F_SETOWN": 8, "F_SETOWN_EX": 15, "F_SETLEASE": 1024}
_IOCTLS = {
    "TIOCSTI": 0x5412,
    "FIOSETOWN": 0x8901,
    "SIOCSPGRP": 0x8902,
    "FS_IOC_SETFLAGS": 0x40086602,
    "FS_IOC_FSSETXATTR": 0x401C5820,
}
_LANDLOCK_WITH_TRUNCATE = 3
_SECCOMP_GET_NOTIF_SIZES = 3


def for_a_program(may_start_processes: bool) -> Filter:
    """Allows no network, and no way out of the process's group."""
    calls = _with_common_exceptions()
    calls.errno("socket", errno.EPERM)
    # asyncio needs a pair of sockets. A pair for datagrams could also send to any socket that has a path.
    calls.allow("socketpair", args=[ArgCmp(1, CmpOp.MASKED_EQ, socket.SOCK_STREAM, 0xF)])
    shared_memory = mmap.MAP_SHARED | mmap.MAP_ANONYMOUS  # which the limit on memory would not count
    calls.errno("mmap", errno.ENOMEM, args=[_has(3, shared_memory)])
    calls.allow("seccomp", args={0: _SECCOMP_GET_NOTIF_SIZES})  # seccompy asks this just after loading a filter
    calls.notify(BIRTH)
    calls.allow("clone", args=[_has(0, _CLONE_THREAD)])
    for name in _present("clone", "fork", "vfork"):
        if may_start_processes:
            calls.allow(name)
        else:
            calls.errno(name, errno.EAGAIN)
    return _allowing(calls, _FOR_ALL)


def for_users_code() -> Filter:
    """Allows the network and processes."""
    return _allowing(_with_common_exceptions(), _FOR_ALL + _FOR_USERS_CODE)


def _with_common_exceptions() -> Filter:
    """Returns a filter with the rules that go before the lists. Of a call's rules, the first that matches holds."""
    calls = Filter(Action.ERRNO | errno.ENOSYS, flags=FilterFlag.NEW_LISTENER)
    for name in _present(*SIGNALS, *METADATA):
        calls.notify(name)
    for name in _present("chown", "fchown", "lchown", "fchownat"):
        calls.errno(name, 0)  # it succeeds and does nothing, since tar and cp under root stop if it fails
    for name in _present("setxattr", "lsetxattr", "fsetxattr", "removexattr", "lremovexattr", "fremovexattr"):
        calls.errno(name, errno.ENOTSUP)
    for command in _FCNTLS.values():
        calls.errno("fcntl", errno.EPERM, args=[ArgCmp(1, CmpOp.MASKED_EQ, command, _LOW_HALF)])
    for request in _IOCTLS.values():
        calls.errno("ioctl", errno.EPERM, args=[ArgCmp(1, CmpOp.MASKED_EQ, request, _LOW_HALF)])
    for bit in range(32):
        if _CLONE_NAMESPACES & (1 << bit):
            calls.errno("clone", errno.EPERM, args=[_has(0, 1 << bit)])
    for name in ("prlimit64", "sched_setaffinity", "sched_setscheduler"):
        calls.allow(name, args={0: 0})  # 0 names the caller itself
    calls.allow("setpriority", args={0: os.PRIO_PROCESS, 1: 0})
    _forbid_truncating_what_is_only_read(calls)
    return calls


def _forbid_truncating_what_is_only_read(calls: Filter) -> None:
    """Does what Landlock itself does only since Linux 6.2."""
    flags_at = {"open": 1, "openat": 2}
    for name in _present(*flags_at):
        for mode in (os.O_RDONLY, os.O_ACCMODE):
            truncates = ArgCmp(flags_at[name], CmpOp.MASKED_EQ, os.O_TRUNC | mode, os.O_TRUNC | os.O_ACCMODE)
            calls.errno(name, errno.EACCES, args=[truncates])
    if landlockpy.abi_version() >= _LANDLOCK_WITH_TRUNCATE:
        calls.allow("truncate")


def _allowing(calls: Filter, names: list[str]) -> Filter:
    for name in _present(*names):
        calls.allow(name)
    assert calls.program  # compiled now, so that no fork has to
    return calls


def _has(argument: int, bits: int) -> ArgCmp:
    return ArgCmp(argument, CmpOp.MASKED_EQ, bits, bits)


def _present(*names: str) -> list[str]:
    """Leaves out the old calls that ARM64 does not have."""
    tables = {"x86_64": seccompy.syscalls.X86_64_SYSCALLS, "aarch64": seccompy.syscalls.AARCH64_SYSCALLS}
    return [name for name in names if name in tables[seccompy.arch()]]
