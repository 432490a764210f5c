"""The cases that only the UCX route has: its other consumers, what `weftline exec` refuses, and an installation."""

import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import netcases
from mpi_jobs import CONTAINED, ROOT, Mpi, carried, compiled, forced, require, run, run_ranks

# Open MPI then gives its collectives to UCC, and UCC its messages to UCP.
WITH_UCC = ("OMPI_MCA_coll=^sm,han,hcoll", "OMPI_MCA_coll_ucc_enable=1", "OMPI_MCA_coll_ucc_priority=100", "UCC_TLS=ucp")
# Each runs with every test that takes it.
PERFTEST_OPTIONS = {
    "": ["-s 8", "-s 8 -e -z", "-s 8 -T 2 -M multi"],
    "tag|stream|am|put|get": ["-s 100000"],
    # A one-sided operation on shared memory wakes nobody, on UCX either, so only these can sleep.
    "tag|stream|am": ["-s 8 -E sleep", "-D iov,iov -s 100,9000,70000"],
    "tag": ["-C", "-U"],
    "stream": ["-r recv_data"],
    "am": ["-H 1000", "-y -s 100000"],
}
PYTHON_PROGRAM = "from mpi4py import MPI; assert MPI.COMM_WORLD.allreduce([MPI.COMM_WORLD.rank]) == [0, 1]"


def openshmem(mpi: Mpi, transport: str) -> str:
    # Open MPI's locks lose updates in a program that is position-independent, on UCX too.
    program = compiled(mpi, "shmem", "-no-pie", "-loshmem")
    logs, traffic = forced(replace(mpi, launcher=str(Path(mpi.launcher).with_name("oshrun"))), transport, 3, [program], 120)
    require(all("all as it should be" in log for log in logs), "a rank has not finished", "".join(logs))
    return traffic


def ucc_is_used(mpi: Mpi, transport: str) -> str:
    verbose = replace(mpi, settings=(*WITH_UCC, "OMPI_MCA_coll_ucc_verbose=3"))
    logs, traffic = forced(verbose, transport, 3, [compiled(mpi, "flow"), "pairs", "1", "8"], 120)
    require(all("running ucc barrier" in log and "fallback" not in log for log in logs), "UCC was not used", logs[0])
    return traffic


def perftest(prefix: str, transport: str) -> str:
    """Every test of the UCP interface that the program lists."""
    program = f"{prefix}/bin/ucx_perftest"
    listing = subprocess.run([program, "-h"], capture_output=True, text=True, check=False).stdout
    tests = re.findall(r"^ +(\w+) - UCP ", listing, re.M)
    require(len(tests) >= 15, "it lists fewer tests than UCX 1.22 has", listing)
    runs = [
        f"-t {test} {options}"
        for test in tests
        for kinds, choices in PERFTEST_OPTIONS.items()
        for options in (choices if re.search(kinds, test) else [])
    ]
    for options in runs:
        command = f"weftline exec -- {program} -n 50 -w 5 {options}"
        both = f"{command} & until ss -Hltn sport 13337 | grep -q .; do sleep 0.02; done; {command} 127.0.0.1 && wait $!"
        output = run(["env", "UCX_LOG_LEVEL=info", f"UCX_TLS={transport}", "sh", "-c", both], 120)
        # Memory that is mapped into both processes needs no connection.
        used = set(carried(output)) or ({"shm"} if output.count("it had no connection") >= 2 else set())
        is_ours = output.count("serves as libucp") == 2 and used == {transport}
        require(is_ours and re.search(r"Final: +(50|100) ", output), f"{options} has not run on weftline to its end", output)
    return f"{len(tests)} tests, {len(runs)} runs"


def never_runs_on_ucx(mpi: Mpi) -> str:
    """A rank that loses the library, as on a host that lacks it, fails with the reason."""
    without = ["sh", "-c", 'unset LD_PRELOAD; exec "$@"', "-", compiled(mpi, "flow"), "pairs", "1", "8"]
    (code,), output = netcases.run_all([[*CONTAINED, netcases.AS_USER, *mpi.by_recipe(), "-n", "2", *without]], 60)
    require(code and "loaded-UCX-in-place-of-weftline" in output, "the job has not failed with the reason", output)
    return ""


def env_serves_a_script(mpi: Mpi) -> str:
    program = compiled(mpi, "flow")
    script = ["env", "WEFTLINE_LOG=info", "sh", "-c", f'eval "$(weftline env {program})" && exec "$@"', "-", mpi.launcher]
    logs = run_ranks(script, 2, [program, "pairs", "1", "8"], 60)
    require(all("serves as libucp" in log for log in logs), "a rank has not loaded weftline", "".join(logs))
    return ""


def installation(mpis: list[Mpi]) -> str:
    """It installs the last commit from a clone, through a staging folder, and uses it when the clone has gone."""
    folder = Path(tempfile.mkdtemp(dir=os.getcwd()))
    clone, stage, prefix = folder / "clone", folder / "stage", folder / "new prefix"
    subprocess.run(["git", "clone", "-q", ROOT, clone], check=True)
    make = ["make", "-C", str(clone), "install", f"PREFIX={prefix}", f"DESTDIR={stage}", "CARGO=cargo --offline"]
    built = subprocess.run(make, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    require(built.returncode == 0 and not prefix.exists(), "make install has failed", built.stdout)
    require("transports: shm, mlx5, verbs, udapl, tcp" in built.stdout, "it has not named each transport", built.stdout)
    shutil.move(f"{stage}{prefix}", prefix)
    shutil.rmtree(clone)
    for name in ["include/fi_weftline.h", "share/man/man1/weftline-exec.1", "share/bash-completion/completions/weftline"]:
        require((prefix / name).stat().st_size, f"{name} is empty", "")
    require(f"set prefix {{{prefix}}}" in next(prefix.glob("share/modulefiles/weftline/*")).read_text(), "no module", "")
    link = f'cd {folder}; echo "void ucp_cleanup(); int main() {{ ucp_cleanup(0); }}" >a.c'
    link += '; eval "cc a.c $(pkg-config --cflags --libs weftline)" && ./a.out'
    run(["env", f"PKG_CONFIG_PATH={prefix}/lib/pkgconfig", "sh", "-c", link], 60)
    for mpi in mpis:
        for via in ["ucx", "libfabric"]:
            settings = ["-u", "FI_PROVIDER_PATH", "WEFTLINE_LOG=info", "MPIR_CVAR_NOLOCAL=1"]
            launcher = ["env", *settings, f"{prefix}/bin/weftline", "exec", "--via", via, "--", mpi.launcher]
            for program in [[compiled(mpi, "flow"), "pairs", "2", "100000"], [mpi.python, "-c", PYTHON_PROGRAM]]:
                for log in run_ranks(launcher, 2, program, 60):
                    require(carried(log).get("shm"), f"weftline has carried nothing via {via} under {mpi.launcher}", log)
    return f"C and Python under {len(mpis)} MPIs, by both routes"
