"""A real Slurm of one node on 127.0.0.1, with all its files in one folder."""

import getpass
import os
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager

from helpers import command, wait_for

SEARCHED = os.pathsep.join([os.environ["PATH"], "/usr/sbin"])
DAEMONS = [shutil.which(name, path=SEARCHED) for name in ("slurmctld", "slurmd")]
IS_INSTALLED = all([*DAEMONS, shutil.which("sbatch")])

# Jobs in `urgent` pre-empt those in `main`. A requeued job waits for `cred_expire` seconds.
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=2
NodeName=node NodeHostname={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes=node Default=YES PriorityTier=1
PartitionName=urgent Nodes=node PriorityTier=2
"""


def queued():
    """Each job's number, state and name."""
    code, told = command("squeue", "--array", "--noheader", "--format", "%i %T %j")
    assert code == 0, told
    return [tuple(line.split()) for line in told.splitlines()]


@contextmanager
def one_node(folder, setenv):
    with socket.socket() as first, socket.socket() as second:
        for each in (first, second):
            each.bind(("127.0.0.1", 0))
        ports = [each.getsockname()[1] for each in (first, second)]
    host, user = socket.gethostname().partition(".")[0], getpass.getuser()
    text = CONFIGURATION.format(host=host, ports=ports, user=user, folder=folder)
    for made in ("state", "spool"):
        (folder / made).mkdir(parents=True)
    (folder / "slurm.conf").write_text(text)
    setenv("SLURM_CONF", str(folder / "slurm.conf"))
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with ExitStack() as stack:
        for words in ([DAEMONS[0], "-D"], [DAEMONS[1], "-D", "-N", "node"]):
            stack.callback(stack.enter_context(subprocess.Popen(words, **quiet)).terminate)
        wait_for(lambda: "idle\n" in command("sinfo", "--noheader", "--format", "%t")[1], 30)
        try:
            yield
        finally:
            command("scancel", "--user", user)
            wait_for(lambda: not queued(), 30)
