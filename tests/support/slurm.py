"""A real Slurm of two nodes, in namespaces of its own: it has only loopback, and ends with its first process."""

import contextlib
import os
import shutil
import subprocess

import psutil

from tests.support.project import leave_out, wait_until

_CONFIG = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=100
GresTypes=gpu
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval={backfill_seconds}
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=60
NodeName=one NodeHostname=localhost NodeAddr={address} Port=17001 CPUs=4 RealMemory=4000 Gres=gpu:2
NodeName=two NodeHostname=localhost NodeAddr={address} Port=17002 CPUs=4 RealMemory=4000 Gres=gpu:2
PartitionName=low Nodes=one,two Default=YES PriorityTier=1
PartitionName=high Nodes=one,two PriorityTier=2 PreemptMode=OFF
"""
# Slurm counts these as GPUs, and CUDA is not told of them.
_GPUS = "Name=gpu File=/dev/null Flags=no_gpu_env\nName=gpu File=/dev/zero Flags=no_gpu_env\n"
# Slurm resolves no address on a machine whose only one is 127.0.0.1.
_START = """
hostname localhost && ip link set lo up && ip address add 127.0.0.2/8 dev lo && ip address add 10.77.0.1 dev lo || exit
slurmctld -D & slurmd -D -N one & slurmd -D -N two & wait
"""


@contextlib.contextmanager
def cluster(folder, for_ray=False):
    """Gives a function that runs one of Slurm's commands there, and returns what it printed.

    Ray would replace a loopback address, and only the backfill scheduler starts a job of two components.
    """
    if os.geteuid() or not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "ip"))):
        leave_out("no Slurm: as root, apt-get install slurmctld slurmd slurm-client iproute2")
    address = "10.77.0.1" if for_ray else "127.0.0.1"
    config = _CONFIG.format(folder=folder, address=address, backfill_seconds=1 if for_ray else 30)
    (folder / "slurm.conf").write_text(config)
    (folder / "gres.conf").write_text(_GPUS)
    env = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}
    namespaces = ["--net", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child"]
    with (folder / "daemons.log").open("w") as log:
        command = ["unshare", *namespaces, "sh", "-c", _START]
        holder = subprocess.Popen(command, env=env, cwd=folder, stdout=log, stderr=log)

    def run(*command, cwd=folder, variables=None):
        entering = ["nsenter", f"--target={first.pid}", "--net", "--uts", "--pid", "--mount", f"--wd={cwd}"]
        done = subprocess.run(
            [*entering, *command], env=env | (variables or {}), capture_output=True, text=True, timeout=60
        )
        assert done.returncode == 0, done.stderr + (folder / "daemons.log").read_text()
        return done.stdout.strip()

    try:
        (first,) = wait_until(psutil.Process(holder.pid).children, 10)
        wait_until((folder / "slurmd-two.pid").exists, 30)
        wait_until(lambda: run("sinfo", "--noheader", "--partition=low", "--format=%D %T") == "2 idle", 60)
        yield run
    finally:
        holder.kill()
        holder.wait(10)
