"""mpi4py's own tests on weftline, held against the stack that weftline replaces on that route."""

import os
import re
from functools import cache

from mpi_jobs import ALL_TRAFFIC, Mpi, forced, require, run_ranks

# The tests that are left out fail or hang on libfabric's own providers too. testDistgraphcomm does so only at times:
# MPICH probes for any source and then receives from any source, which need not give the same message.
MESSAGES = "-i p2p_ -i cco_ -i test_comm -i test_request -i msgzero -x testDistgraphcomm"
WINDOWS = "-i test_rma -i test_win"
WHOLE = "-e spawn -e dynproc -e util_pool -e ulfm -x testDistgraphcomm"
# Over UCC, Open MPI's nonblocking collectives that take arrays of counts crash on UCX too.
COLLECTIVES = "-i cco_ -e cco_nb_vec -x testReduceScatter"
STOCK_OPENMPI = "--mca pml cm --mca mtl ofi --mca btl self,tcp --mca osc ^sm,ucx --mca coll ^sm,han,ucc,hcoll"
STOCK_UCX = "OMPI_MCA_pml=ucx OMPI_MCA_btl=self OMPI_MCA_pml_ucx_tls=any OMPI_MCA_pml_ucx_devices=any MPIR_CVAR_CH4_NETMOD=ucx"
# A rank's exit status says only that a test has failed, and would end the other ranks before their reports.
WHATEVER_THE_STATUS = ("sh", "-c", '"$@" || [ $? = 1 ]', "-")


def skipped(logs: list[str]) -> set[str]:
    return {name for log in logs for name in re.findall(r"\((\S+)\) \.\.\. skipped", log)}


def failed(logs: list[str]) -> set[str]:
    return {name for log in logs for name in re.findall(r"^(?:FAIL|ERROR): \S+ \((\S+)\)", log, re.M)}


@cache
def on_stock(mpi: Mpi, transport: str, ranks: int, program: tuple[str, ...]) -> list[str]:
    if mpi.route == "ucx":
        tls = f"UCX_TLS=self,{transport}"
        launcher = ["env", *STOCK_UCX.split(), *ALL_TRAFFIC["ucx"], *mpi.settings, tls, mpi.launcher]
    elif mpi.is_mpich():
        launcher = ["env", "FI_PROVIDER=tcp", "MPIR_CVAR_CH4_NETMOD=ofi", "MPIR_CVAR_NOLOCAL=1", mpi.launcher]
    else:
        launcher = [mpi.launcher, *STOCK_OPENMPI.split(), "--mca", "opal_common_ofi_provider_include", "tcp;ofi_rxm"]
    return run_ranks(launcher, ranks, list(program), 3600)


def mpi4py(source: str, compares_skips: bool, mpi: Mpi, tests: str, transport: str, ranks: int) -> str:
    """No test may fail unless it fails on the stock stack too."""
    # Over Open MPI's osc/ucx, the locks of mpi4py.util.sync that span two windows hang on UCX too. Its PML has no
    # sessions, whose tests now and then crash PMIx.
    tests += "" if mpi.is_mpich() else " -e util_sync -e test_session"
    # This test calls MPI_Win_test once after a barrier, and MPICH answers before it makes progress. Among three ranks or
    # more, the barrier's message through a third rank may overtake the one from MPI_Win_complete, as MPI allows.
    tests += " -x testStartCompletePostTest" if mpi.is_mpich() and ranks > 2 else ""
    program = (*WHATEVER_THE_STATUS, mpi.python, f"{source}/test/main.py", "-v", "--no-numpy", *tests.split())
    logs, traffic = forced(mpi, transport, ranks, list(program), 900)
    for log in logs:
        require(re.search(r"^Ran [1-9]\d* tests.*\n\n(OK|FAILED)", log, re.M), "the tests did not run to their end", log)
        require("\n\nOK" in log or failed([log]), "the report names no test that has failed", log)
    # The stock stacks spin, and take very long with more ranks than cores.
    if (compares_skips and ranks <= len(os.sched_getaffinity(0))) or failed(logs):
        stock = on_stock(mpi, transport if mpi.route == "ucx" else "tcp", ranks, program)
        for verb, kind in [("fail", failed), ("skip", skipped)]:
            more = sorted(kind(logs) - kind(stock))
            require(not more, f"the stock stack does not {verb} {more}", "".join(logs))
    ran = re.findall(r"Ran (.* tests)", logs[0])[0]
    return f"{ran}, {len(skipped(logs))} skipped, {len(failed(logs))} fail as on the stock stack, {traffic}"
