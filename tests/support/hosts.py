"""Hosts on a network of their own, which has no route out. Each has its own name, processes and mounts.

Their packets pass through a thread of this process, which can delay them or drop them. That needs no netem in the
kernel, and no root.
"""

import collections
import contextlib
import os
import select
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from tests.support.project import leave_out, unless_gone

INTERFACE = "eth0"
_PACKET_BYTES = 65_535
_NAMESPACES = ["--net", "--uts", "--pid"]
# A host's first process makes its network card, hands us the other end, and lives until we close the socket.
_FIRST_PROCESS = f"""
import fcntl, os, signal, socket, struct, subprocess, sys
name, address, folder = sys.argv[1:]
card = os.open("/dev/net/tun", os.O_RDWR)
fcntl.ioctl(card, 0x400454CA, struct.pack("16sH22x", b"{INTERFACE}", 0x1001))  # TUNSETIFF, for bare IP packets
socket.sethostname(name)
subprocess.run(["sh", "-ec", f'''
    ip link set lo up
    ip address add {{address}}/24 dev {INTERFACE}
    ip link set {INTERFACE} up mtu {_PACKET_BYTES}
    mount --bind {{folder}}/hosts /etc/hosts
    if [ -e /etc/resolv.conf ]; then mount --bind /dev/null /etc/resolv.conf; fi
'''], check=True)
signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # which reaps the orphans
channel = socket.socket(fileno=0)
socket.send_fds(channel, [b"up"], [card])
channel.recv(1)
"""


class Host:
    """Sees this machine's files, but for those that it is told to hide."""

    def __init__(self, name, address, folder):
        self.name = name
        self.address = address
        self.temporary = folder / name  # its TMPDIR
        self.is_cut = False  # while it is, no packet comes or goes, and nobody is told
        self.temporary.mkdir()
        self._started = []
        self._channel, theirs = socket.socketpair()
        namespaces = ["--map-root-user", *_NAMESPACES, "--mount-proc", "--fork", "--kill-child"]
        command = ["unshare", *namespaces, sys.executable, "-I", "-S", "-c", _FIRST_PROCESS, name, address, folder]
        with theirs:
            self._holder = subprocess.Popen(command, stdin=theirs, cwd="/")
        self._channel.settimeout(60)
        _, cards, _, _ = socket.recv_fds(self._channel, 2, 1)
        if not cards:
            leave_out("no hosts: they need user namespaces, /dev/net/tun and iproute2")
        [self.card] = cards
        [self._first] = psutil.Process(self._holder.pid).children()

    def prefix(self, cwd="/"):
        """Returns the words that run a command on this host. Signals do not pass through them."""
        entering = ["nsenter", f"--target={self._first.pid}", "--user", "--preserve-credentials", "--mount"]
        no_proxies = [f"--unset={name}" for name in os.environ if name.lower().endswith("_proxy")]
        return [*entering, *_NAMESPACES, "env", f"--chdir={cwd}", *no_proxies, f"TMPDIR={self.temporary}"]

    def start(self, *command, cwd="/", env=None, **options):
        """Returns a process that ends with the command, or at the latest with the host."""
        process = subprocess.Popen([*self.prefix(cwd), *command], env=os.environ | (env or {}), **options)
        self._started.append(process)
        return process

    def run(self, *command):
        return subprocess.run(
            [*self.prefix(), *command], check=True, stdout=subprocess.PIPE, text=True, timeout=60
        ).stdout

    @contextlib.contextmanager
    def hiding(self, folder):
        """Has the folder look empty on this host, as it would without a shared file system."""
        self.run("mount", "-t", "tmpfs", "tmpfs", folder)
        try:
            yield
        finally:
            self.run("umount", "--lazy", folder)

    def processes(self):
        """Returns all that runs on this host, but for its first process."""
        own = _namespace_of(self._first)
        return [one for one in psutil.process_iter() if one != self._first and _namespace_of(one) == own]

    def switch_off(self):
        """Kills all its processes at once."""
        self._channel.close()
        for process in [self._holder, *self._started]:
            process.wait(30)


def _namespace_of(process):
    with contextlib.suppress(FileNotFoundError, PermissionError, ProcessLookupError):
        if unless_gone(process.status) != psutil.STATUS_ZOMBIE:
            return Path(f"/proc/{process.pid}/ns/pid").readlink()
    return None


class Network:
    def __init__(self, hosts):
        self.hosts = hosts
        self.delay = 0.0  # seconds that a packet takes, each way
        self._by_address = {socket.inet_aton(host.address): host for host in hosts}

    def carry(self, stop):
        senders = {host.card: host for host in self.hosts}
        on_their_way = collections.deque()
        while not stop.is_set():
            until_next = on_their_way[0][0] - time.monotonic() if on_their_way else 0.1
            readable, _, _ = select.select(senders, [], [], max(until_next, 0))
            for card in readable:
                packet = os.read(card, _PACKET_BYTES)
                receiver = self._by_address.get(packet[16:20])
                if receiver and not receiver.is_cut and not senders[card].is_cut:
                    on_their_way.append((time.monotonic() + self.delay, receiver, packet))
            while on_their_way and on_their_way[0][0] <= time.monotonic():
                _, receiver, packet = on_their_way.popleft()
                os.write(receiver.card, packet)


@contextlib.contextmanager
def network(*names):
    """Yields a network that has a host of each name. They know each other by those."""
    addresses = {name: f"10.77.0.{number}" for number, name in enumerate(names, start=1)}
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="net-")))  # short, for sockets' paths
        lines = [f"{address} {name}\n" for name, address in addresses.items()]
        (folder / "hosts").write_text("".join(["127.0.0.1 localhost\n", *lines]))
        hosts = []
        for name, address in addresses.items():
            hosts.append(Host(name, address, folder))
            stack.callback(os.close, hosts[-1].card)
            stack.callback(hosts[-1].switch_off)
        made = Network(hosts)
        stop = threading.Event()
        carrier = threading.Thread(target=made.carry, args=[stop], daemon=True)
        carrier.start()
        stack.callback(carrier.join, 10)
        stack.callback(stop.set)
        yield made
