"""Works out which files confined code may read.

Landlock can only allow: a file, or a folder with all that is in it. So to hide a file in a folder that is allowed,
each of the file's neighbours is allowed in the folder's place.
"""

import contextlib
import os
import re
import stat
import sys
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from grpo.storage.paths import RunPaths

# A whole prefix would be too much: containers keep projects in /usr/src, and a project may be its own environment.
_PARTS_OF_A_PREFIX = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share", "ssl", "pyvenv.cfg")
_FOR_EVERY_PROGRAM = ("/etc/ld.so.cache", "/etc/alternatives", "/etc/localtime", "/etc/mime.types", "/proc/cpuinfo")
_PACKAGES = ("site-packages", "dist-packages")
# /proc is safe to read: Landlock keeps a confined process from the memory and the variables of any that is not.
_OF_THE_MACHINE = ("/etc", "/etc/resolv.conf", "/proc", "/sys")
_CERTIFICATES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")
_ALWAYS_PRIVATE = ("/dev", "/run/secrets")  # even if the project is the root folder
_NAMES_A_PRIVATE_PATH = (
    *("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_TOKEN_PATH"),
    *("KUBECONFIG", "NETRC", "RAY_AUTH_TOKEN_PATH"),
)
_PRIVATE_NAME = re.compile(
    r"\..*"  # such as .env, .ssh, .netrc, and .git, which has the data's history
    r"|.*\.(env|pem|key|p12|pfx|keytab)"
    r"|id_(rsa|ecdsa|ed25519).*"
    r"|(.*[-_.])?(secrets?|credentials?|service[-_]account)(\.(json|ya?ml|toml|ini|txt))?",
    re.IGNORECASE,
)
_MOST_ENTRIES = 50_000  # of one folder's tree that are looked at for private files, the shallowest first


@dataclass(frozen=True)
class Access:
    """Lists the files and folders that are open to a confined process."""

    read: list[str]
    write: list[str]
    listed: list[str] = field(default_factory=list)  # folders in which names may be seen, but not every file be read


def folders_of_commands() -> list[Path]:
    """Returns PATH for confined programs. With it, `python` is the one that runs grpo."""
    given = [Path(folder) for folder in os.get_exec_path()]
    usual = [folder for folder in given if folder.is_absolute() and folder.name in ("bin", "sbin")]
    return list(dict.fromkeys([Path(sys.executable).parent, *usual, Path("/usr/bin"), Path("/bin")]))


def software() -> list[Path]:
    """Returns where the system's programs, Python and its packages are."""
    prefixes = ["/", "/usr", "/usr/local", sys.prefix, sys.base_prefix]
    found = [Path(prefix, part) for prefix in prefixes for part in _PARTS_OF_A_PREFIX]
    found += map(Path, _FOR_EVERY_PROGRAM)
    found += [Path(folder) for folder in sys.path if Path(folder).name in _PACKAGES]
    for folder in folders_of_commands():
        found += [folder, folder.with_name("lib"), folder.with_name("libexec")]
    libraries = map(Path, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    found += [folder for folder in libraries if folder.is_absolute() and folder.name.startswith("lib")]
    return _real(found)


def among_software(hidden: Iterable[Path]) -> list[Path]:
    """Returns those that a program could read, such as a data set that a package ships."""
    installed = software()
    return [path for path in _real(hidden) if _is_in_any(path, installed)]


def private_on_this_machine() -> list[Path]:
    """Returns the places of credentials and caches that are known without a search."""
    variables = [name for name in os.environ if name in _NAMES_A_PRIVATE_PATH or "CREDENTIAL" in name]
    return [*map(Path, _ALWAYS_PRIVATE), *Path.home().glob(".*"), *_named_by(variables)]


def for_users_code(projects: Iterable[Path], hidden: Iterable[Path], read: list[str], write: list[str]) -> Access:
    """Opens the machine's software and settings, and the projects but for their private files."""
    installed = software()
    on_the_path = [Path(folder) for folder in sys.path if Path(folder).is_dir()]  # such as editable installs
    projects = [folder for folder in _real([*projects, *on_the_path]) if not _is_in_any(folder, installed)]

    private = [*hidden, *private_on_this_machine()]
    private += _search(Path("/etc"), _is_for_its_owner)
    for project in projects:
        private += _search(project, is_private)
    opened = _real([*map(Path, read), *_named_by(_CERTIFICATES)])
    private = [path for path in map(Path.resolve, private) if path not in opened]

    ours = Path(__file__).parents[1]
    roots = [*installed, ours, *map(Path, _OF_THE_MACHINE), *projects, *opened]
    return Access(
        read=list(map(str, all_but(roots, private))),
        write=list(map(str, _real(map(Path, write)))),
        listed=[str(root) for root in _real(roots) if root.is_dir()],
    )


def all_but(roots: Iterable[Path], hidden: Iterable[Path]) -> list[Path]:
    """Returns paths that cover the roots, but for what is hidden in them. A root inside a hidden folder stays open."""
    hidden = set(map(Path.resolve, hidden))
    holds_hidden = {parent for path in hidden for parent in path.parents}
    allowed = []
    waiting = _real(roots)
    while waiting:
        path = waiting.pop()
        if path in holds_hidden and path not in hidden:
            with contextlib.suppress(PermissionError):  # then nothing in it is allowed
                waiting += [entry for entry in path.iterdir() if not entry.is_symlink()]  # a link may lead anywhere
        elif path not in hidden:
            allowed.append(path)
    covered = set(allowed)
    return sorted(path for path in covered if covered.isdisjoint(path.parents))


def _real(paths: Iterable[Path]) -> list[Path]:
    """Returns those that exist, once each, without links. `Path.exists` raises on one that we may not look at."""
    return list(dict.fromkeys(path.resolve() for path in paths if os.path.exists(path)))  # noqa: PTH110


def _is_in_any(path: Path, folders: list[Path]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)


def _named_by(variables: Iterable[str]) -> list[Path]:
    return [Path(os.environ[name]) for name in variables if os.environ.get(name)]


def _search(root: Path, is_wanted: Callable[[Path], bool]) -> list[Path]:
    """Returns the wanted files and folders in the tree. It leaves out links, packages, and other file systems."""
    found = []
    waiting = deque([root] if root.is_dir() else [])
    device = root.stat().st_dev
    seen = 0
    while waiting and seen < _MOST_ENTRIES:
        with contextlib.suppress(PermissionError, FileNotFoundError), os.scandir(waiting.popleft()) as entries:
            for entry in entries:
                seen += 1
                if entry.is_symlink():
                    continue
                if is_wanted(Path(entry.path)):
                    found.append(Path(entry.path))
                elif (
                    entry.is_dir() and entry.name not in (*_PACKAGES, "node_modules") and entry.stat().st_dev == device
                ):
                    waiting.append(Path(entry.path))
    return found


def _is_for_its_owner(path: Path) -> bool:
    return not path.stat().st_mode & stat.S_IROTH


def is_private(path: Path) -> bool:
    """Says whether it is named like a credential, or is another run's folder, whose episodes hold gold answers."""
    if _PRIVATE_NAME.fullmatch(path.name):
        return True
    return path.is_dir() and len(_real([RunPaths(path).config, RunPaths(path).status])) == 2
