"""Applies the kernel's restrictions to this process and all that it starts. None of them can be undone."""

import contextlib
import ctypes
import os
import stat

import landlockpy
import seccompy
from landlockpy import AccessFS, AccessNet, Scope
from seccompy.notify import Listener

from grpo.sandbox.paths import Access

_READ = AccessFS.READ_FILE | AccessFS.READ_DIR | AccessFS.EXECUTE
_WRITE = landlockpy.fs_for_abi(landlockpy.flags.LATEST_ABI) & ~(AccessFS.MAKE_CHAR | AccessFS.MAKE_BLOCK)
_OF_A_FILE = (
    AccessFS.READ_FILE
    | AccessFS.EXECUTE
    | AccessFS.WRITE_FILE
    | AccessFS.TRUNCATE
    | AccessFS.IOCTL_DEV
    | AccessFS.RESOLVE_UNIX
)
_FOR_ALL = {
    "/dev/null": _WRITE,
    "/dev/zero": _READ,
    "/dev/random": _READ,
    "/dev/urandom": _READ,
    # The C library asks these sockets for the addresses of hosts and the names of users.
    "/run/systemd/resolve/io.systemd.Resolve": AccessFS.RESOLVE_UNIX,
    "/run/nscd/socket": AccessFS.RESOLVE_UNIX,
    "/var/lib/sss/pipes/nss": AccessFS.RESOLVE_UNIX,
}

_CAPABILITIES_VERSION = 0x20080522
_CAP_DAC_OVERRIDE = 1 << 1
_libc = ctypes.CDLL(None, use_errno=True)


def obstacle() -> str | None:
    """Returns why this process can't confine itself, with the cure, or None if it can. It tries that in a fork."""
    try:
        has_landlock = landlockpy.supported()
    except OSError:  # a container's own filter refuses the question
        has_landlock = False
    if not has_landlock:
        return (
            "Landlock is not available. It needs Linux 5.13 or later with `landlock` in the kernel's `lsm=` list, "
            "and in a container a runtime that allows it, such as Docker 23 or later."
        )
    if not seccompy.supported():
        return "seccomp is not available. It needs a kernel with CONFIG_SECCOMP_FILTER, on x86-64 or ARM64."
    error = _error_of_a_filter()
    if error:
        return (
            f"a seccomp filter with a listener can't be installed ({os.strerror(error)}). "
            "The container or the virtual machine may have such a filter of its own."
        )
    return None


def _error_of_a_filter() -> int:
    """Returns the error's number, or 0. It comes by a pipe, as a caller that ignores SIGCHLD gets no exit code."""
    answer, sink = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            restrict_calls(seccompy.Filter(flags=seccompy.FilterFlag.NEW_LISTENER))
        except OSError as error:
            os.write(sink, bytes([error.errno or 1]))
        finally:
            os._exit(0)
    os.close(sink)
    with os.fdopen(answer, "rb") as file:
        number = int.from_bytes(file.read())
    with contextlib.suppress(ChildProcessError):
        os.waitpid(pid, 0)
    return number


def drop_privileges() -> None:
    """Gives up root's powers, but for opening other users' files, which Landlock still bounds.

    In a container, root needs that one for a project that is mounted from the host.
    """
    header = (ctypes.c_uint32 * 2)(_CAPABILITIES_VERSION, 0)
    held = (ctypes.c_uint32 * 6)()  # effective, permitted and inheritable, for each half of 64 bits
    _checked(_libc.capget(header, held))
    kept = held[0] & _CAP_DAC_OVERRIDE
    _checked(_libc.capset(header, (ctypes.c_uint32 * 6)(kept, kept)))


def _checked(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), "can't drop capabilities")


def restrict_files(access: Access) -> None:
    """Denies every file that `access` does not name. It must be called while the process has one thread."""
    rights = dict.fromkeys(access.listed, AccessFS.READ_DIR) | dict.fromkeys(access.read, _READ) | _FOR_ALL
    rights |= dict.fromkeys(access.write, _WRITE)
    with landlockpy.Ruleset(handled_net=AccessNet.NONE, scoped=Scope.SIGNAL) as rules:
        for path, wanted in rights.items():
            try:
                is_folder = stat.S_ISDIR(os.stat(path).st_mode)  # noqa: PTH116 (this is on every program's path)
            except (FileNotFoundError, PermissionError):  # then it stays out of reach
                continue
            rules.allow_path(path, wanted if is_folder else wanted & _OF_A_FILE)
        rules.restrict()


def restrict_calls(calls: seccompy.Filter) -> Listener:
    """Returns the listener on which a warden must answer. The caller passes it on, and closes its own."""
    listener = calls.load()
    assert listener is not None
    return listener
