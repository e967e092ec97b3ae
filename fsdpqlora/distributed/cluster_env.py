"""Translates the environment variables of srun and MPI launchers into torchrun's. Nothing here imports torch."""

import os
import re
import socket
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil

from fsdpqlora.config.flags import MachineFlags
from fsdpqlora.errors import UserError
from fsdpqlora.system.resources import usable_cores

JOB_IDS = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT", "PBS_JOBID", "PALS_APID", "PMIX_NAMESPACE")
PORTS = range(20000, 32000)  # below the system's ephemeral ports


class Launcher(NamedTuple):
    rank: str  # `rank` and `local_rank` are names of environment variables
    local_rank: str
    sizes: Callable[[], tuple[int, int]]  # the world size and the number of ranks on this machine
    rendezvous: Callable[[], tuple[str | None, int]]  # rank 0's address, if it is known, and a port


def _numbers(*names: str) -> tuple[int, int]:
    size, local_size = (int(os.environ[name]) for name in names)
    return size, local_size


def _has_a_terminal() -> bool:
    with suppress(OSError), open("/dev/tty"):
        return True
    return False


def _slurm_sizes() -> tuple[int, int]:
    # An `srun --pty` shell runs the command in one task. A nested srun inherits the variable but has no terminal.
    if "SLURM_PTY_PORT" in os.environ and _has_a_terminal():
        return 1, 1
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"])  # such as 2(x3),1
    counts = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    return sum(counts), counts[int(os.environ.get("SLURM_NODEID", 0))]


def _pals_sizes() -> tuple[int, int]:
    local_size = int(os.environ["PALS_LOCAL_SIZE"])
    return int(os.environ.get("PMI_SIZE") or local_size * max(1, len(_pbs_hosts()))), local_size


def _scheduler_rendezvous(nodes_variable: str) -> tuple[str | None, int]:
    job = " ".join(os.environ.get(name, "") for name in JOB_IDS)
    nodes = re.sub(r"\[(\d+)[^\]]*\]", r"\1", os.environ.get(nodes_variable, ""))  # containers often lack scontrol
    return nodes.partition(",")[0] or next(iter(_pbs_hosts()), None), PORTS[zlib.crc32(job.encode()) % len(PORTS)]


def _open_mpi_rendezvous() -> tuple[str | None, int]:
    address, port = _scheduler_rendezvous("SLURM_JOB_NODELIST")  # the step's node list omits the first machine
    mpirun = re.search(r"tcp4?://([\d.]+)", os.environ.get("OMPI_MCA_orte_hnp_uri", ""))  # noqa: SIM112
    return address or (mpirun[1] if mpirun else None), port


def _mpich_rendezvous() -> tuple[str | None, int]:
    """Returns rank 0's address and a free port, which rank 0 publishes in the launcher's key-value store."""
    if "PMI_FD" not in os.environ:
        return _scheduler_rendezvous("SLURM_JOB_NODELIST")
    with open(int(os.environ["PMI_FD"]), "r+b", buffering=0, closefd=False) as launcher:

        def ask(command: str) -> dict[str, str]:
            launcher.write(f"cmd={command}\n".encode())
            return dict(re.findall(r"(\w+)=(\S+)", launcher.readline().decode()))

        ask("init pmi_version=1 pmi_subversion=1")
        entry = f"kvsname={ask('get_my_kvsname')['kvsname']} key=fsdpqlora"
        if os.environ["PMI_RANK"] == "0":
            with socket.socket() as free:
                free.bind(("", 0))
                ask(f"put {entry} value={socket.gethostname()}:{free.getsockname()[1]}")
        ask("barrier_in")
        address, _, port = ask(f"get {entry}")["value"].rpartition(":")
        ask("finalize")
    return address, int(port)


# srun comes last, since the MPI launchers use it to start their own helpers.
LAUNCHERS = (
    Launcher(
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        partial(_numbers, "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
        _open_mpi_rendezvous,
    ),
    Launcher("PALS_RANKID", "PALS_LOCAL_RANKID", _pals_sizes, partial(_scheduler_rendezvous, "SLURM_STEP_NODELIST")),
    Launcher("PMI_RANK", "MPI_LOCALRANKID", partial(_numbers, "PMI_SIZE", "MPI_LOCALNRANKS"), _mpich_rendezvous),
    Launcher("SLURM_PROCID", "SLURM_LOCALID", _slurm_sizes, partial(_scheduler_rendezvous, "SLURM_STEP_NODELIST")),
)


def _find_launcher() -> tuple[Launcher | None, dict[str, str]]:
    for launcher in LAUNCHERS:
        with suppress(KeyError):
            numbers = (os.environ[launcher.rank], os.environ[launcher.local_rank], *map(str, launcher.sizes()))
            variables = dict(zip(("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"), numbers, strict=True))
            return (launcher, variables) if variables["WORLD_SIZE"] != "1" else (None, {})
    return None, {}


def cluster_variables() -> dict[str, str]:
    """Returns torchrun's variables under srun or MPI, or none for a single task, which starts its own ranks."""
    return _find_launcher()[1]


def launcher_env(variable: str) -> str:
    """Returns one of torchrun's variables, or its equivalent under srun or MPI."""
    return os.environ.get(variable) or cluster_variables().get(variable, "")


def adopt_launcher(config: MachineFlags) -> None:
    """Sets torchrun's variables under srun or MPI. Existing values win, because torchrun may run under srun."""
    launcher, variables = _find_launcher()
    if "RANK" in os.environ or not launcher:
        return
    if int(variables["RANK"]) >= int(variables["WORLD_SIZE"]):
        raise UserError("The launcher does not say how many ranks it started.", "Set PMI_SIZE to their number.")
    address = config.master_addr or os.environ.get("MASTER_ADDR")
    port = config.master_port or os.environ.get("MASTER_PORT")
    if not (address and port):
        is_local = variables["WORLD_SIZE"] == variables["LOCAL_WORLD_SIZE"]
        found_address, found_port = launcher.rendezvous()
        address = address or ("localhost" if is_local else found_address)
        port = port or found_port
    if not address:
        raise UserError("The launcher does not say which machine has rank 0.", "Pass it as --master_addr.")
    os.environ.update(variables, MASTER_ADDR=address, MASTER_PORT=str(port))
    # If the launcher has not pinned each rank to its own cores, the ranks divide the machine's cores.
    sharing = int(variables["LOCAL_WORLD_SIZE"]) if usable_cores() == os.cpu_count() else 1
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // sharing)))


def choose_gloo_interface() -> None:
    """Gives gloo an interface that other machines can reach. By default it uses whatever the host name resolves to."""
    if os.environ.get("LOCAL_WORLD_SIZE") in (None, os.environ.get("WORLD_SIZE")) or "GLOO_SOCKET_IFNAME" in os.environ:
        return
    if interface := _interface_to(os.environ["MASTER_ADDR"]) or _default_interface():
        os.environ["GLOO_SOCKET_IFNAME"] = interface


def _interface_to(host: str) -> str | None:
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as route:
        route.connect((host, 1))  # connecting a UDP socket sends nothing
        own = route.getsockname()[0]
        for name, addresses in psutil.net_if_addrs().items():
            if not own.startswith("127.") and any(each.address == own for each in addresses):
                return name
    return None


def _default_interface() -> str | None:
    """Returns the default route's interface. On rank 0's machine, MASTER_ADDR may resolve to loopback."""
    with suppress(OSError):
        routes = (line.split() for line in Path("/proc/net/route").read_text().splitlines())
        return next((name for name, destination, *_ in routes if destination == "00000000"), None)
    return None


def _pbs_hosts() -> list[str]:
    with suppress(KeyError, OSError):
        return list(dict.fromkeys(Path(os.environ["PBS_NODEFILE"]).read_text().split()))
    return []
