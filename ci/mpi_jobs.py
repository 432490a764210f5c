"""Starting MPI jobs on weftline by either route, and proving that it has carried their traffic."""

import os
import re
import subprocess
import tempfile
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import netcases

ROOT = Path(__file__).resolve().parent.parent
CASES = ROOT / "ci/mpi-cases"
# Whatever a job starts ends with it.
CONTAINED = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
# These put a host's own traffic on weftline too. They change what a program sees, so no recipe has them.
LOCAL_TRAFFIC = ("MPIR_CVAR_NOLOCAL=1", "OMPI_MCA_coll=^sm,han,ucc,hcoll")
ALL_TRAFFIC = {"libfabric": (*LOCAL_TRAFFIC, "OMPI_MCA_osc=^sm,ucx"), "ucx": (*LOCAL_TRAFFIC, "OMPI_MCA_osc=ucx")}


class Failure(Exception):
    pass


@dataclass(frozen=True)
class Mpi:
    launcher: str
    compiler: tuple[str, ...]
    python: str = ""
    settings: tuple[str, ...] = ()
    route: str = "libfabric"

    @staticmethod
    def under(prefix: str) -> "Mpi":
        link = (f"-I{prefix}/include", f"-L{prefix}/lib", "-lmpi", f"-Wl,-rpath,{prefix}/lib,-rpath-link,{prefix}/lib")
        return Mpi(f"{prefix}/bin/mpiexec", ("cc", *link), f"{prefix}/bin/python")

    def by_recipe(self, *settings: str) -> list[str]:
        """The launcher as a user starts it. The command must be on the path."""
        if self.route == "ucx":
            return ["env", *self.settings, *settings, "weftline", "exec", "--", self.launcher]
        return ["env", f"MPIEXEC={self.launcher}", *self.settings, *settings, str(ROOT / "provider/mpirun")]

    def all_on_weftline(self, *settings: str) -> list[str]:
        return replace(self, settings=(*ALL_TRAFFIC[self.route], *self.settings)).by_recipe(*settings)

    def is_mpich(self) -> bool:
        return "HYDRA" in subprocess.check_output([self.launcher, "--version"], text=True)


DEBIAN = Mpi("mpirun.openmpi", ("mpicc.openmpi",), "/usr/bin/python3")


def require(holds: object, problem: str, output: str) -> None:
    if not holds:
        raise Failure(f"{problem}\n{output[-6000:]}")


def run(command: list[str], seconds: float) -> str:
    """Only a command that builds a machine or a cluster keeps root, and it drops that for its ranks."""
    builds = command[0] in (str(ROOT / "ci/rxe-vm"), "unshare")
    (code,), output = netcases.run_all([CONTAINED + ([] if builds else [netcases.AS_USER]) + command], seconds)
    require(code == 0, f"still running after {seconds} s" if code is None else f"exit code {code}", output)
    return output


def run_ranks(launcher: list[str], ranks: int, program: list[str], seconds: float) -> list[str]:
    """Return what each rank printed."""
    with tempfile.TemporaryDirectory(dir=".") as folder:
        apart = ["sh", "-c", f'exec "$@" >{folder}/${{PMIX_RANK:-$PMI_RANK}} 2>&1', "-"]
        try:
            run([*launcher, "-n", str(ranks), *apart, *program], seconds)
        except Failure as failure:
            raise Failure("\n".join([str(failure), *(log.read_text()[-3000:] for log in Path(folder).iterdir())])) from None
        return [Path(folder, str(rank)).read_text() for rank in range(ranks)]


def carried(log: str) -> dict[str, int]:
    """The bytes that each transport has carried, as the workers in a log say when they close."""
    total: dict[str, int] = {}
    for transport, sent, received in re.findall(r"(\w+) carried (\d+) bytes out and (\d+) in", log):
        total[transport] = total.get(transport, 0) + int(sent) + int(received)
    return total


def forced(mpi: Mpi, transport: str, ranks: int, program: list[str], seconds: float) -> tuple[list[str], str]:
    """Run on one transport, which for verbs is soft-RoCE in a VM. Return each rank's log, and how much was carried."""
    machine = [str(ROOT / "ci/rxe-vm"), "--", netcases.AS_USER] if transport == "verbs" else []
    launcher = [*machine, *mpi.all_on_weftline("WEFTLINE_LOG=info", f"WEFTLINE_TRANSPORTS={transport}")]
    logs = run_ranks(launcher, ranks, program, seconds)
    for log in logs:
        warnings = [line for line in re.findall(r"weftline: .*: (?:warning|error): .*", log) if "credit" not in line]
        require(not warnings, "a healthy rank has warned", "\n".join(warnings))
        used = {name for name, count in carried(log).items() if count} - {"self"}
        require(used == {transport}, f"weftline's counters show traffic over {used}", log)
        require(("serves as libucp" in log) == (mpi.route == "ucx"), "the rank has taken the other route", log)
    return logs, f"{sum(carried(log)[transport] for log in logs) // 2} bytes"


@cache
def compiled(mpi: Mpi, name: str, *options: str) -> str:
    program = f"{tempfile.mkdtemp(dir=os.getcwd())}/{name}"
    subprocess.run([mpi.compiler[0], "-O2", "-o", program, CASES / f"{name}.c", *options, *mpi.compiler[1:]], check=True)
    return program
