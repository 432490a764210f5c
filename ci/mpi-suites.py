#!/usr/bin/env python3
"""Run outside suites and our own MPI programs with all their traffic on weftline, by both routes, and
run `check` under launchers.

    mpi-suites.py --build target/release --mpich PREFIX --openmpi PREFIX --mpi4py SOURCE [PATTERN...]

Each PREFIX has that MPI with Python and mpi4py; Debian's Open MPI, HPCC and Slurm come from the path. A pattern
chooses cases by name, as in the shell, and --list shows them. Needs root: everything lives in private namespaces,
in which the jobs run without privileges.
"""

import argparse
import fnmatch
import os
import re
import shutil
import sys
import tempfile
import time
import tomllib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import inspect_suites
import mpi4py_suite
import netcases
import ucp_suites
from mpi_jobs import CASES, CONTAINED, DEBIAN, Failure, Mpi, carried, compiled, forced, require, run, run_ranks

CROWDED = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}
SLURM = """ClusterName=test
SlurmctldHost=localhost
AuthType=auth/none
CredType=cred/none
SlurmUser=root
ProctrackType=proctrack/linuxproc
StateSaveLocation={0}
SlurmdSpoolDir={0}/spool
TmpFS={0}
SlurmctldPidFile={0}/controller.pid
SlurmdPidFile={0}/node.pid
NodeName=localhost NodeAddr=127.0.0.1
PartitionName=all Nodes=localhost Default=YES State=UP
"""


def flow(mpi: Mpi, transport: str, arguments: str, ranks: int = 2, seconds: float = 60) -> str:
    logs, _ = forced(mpi, transport, ranks, [compiled(mpi, "flow"), *arguments.split()], seconds)
    return " ".join(line for line in "".join(logs).splitlines() if not line.startswith(("libfabric", "weftline")))


def recipe_changes_nothing_seen(mpi: Mpi) -> str:
    """Under the recipe a program sees the host and the windows that it sees under the MPI's own defaults."""
    program = [compiled(mpi, "windows"), "multiple"]
    logs = run_ranks(mpi.by_recipe("WEFTLINE_LOG=info"), 2, program, 60)
    for log, plain in zip(logs, run_ranks([mpi.launcher], 2, program, 60), strict=True):
        seen, expected = (re.findall(r"^sees: (.*)", text, re.M) for text in (log, plain))
        require(seen == expected, f"without the recipe a rank sees {expected}", log)
        require({"2 ranks on its host", "31 in the shared window"} <= set(seen), "the ranks do not share a window", log)
        require(" closed: " in log, "weftline was not used", log)
    return ""


def recipe_keeps_variables(mpi: Mpi) -> str:
    """Each variable that the recipe sets reaches the ranks as the user has set it."""

    def variables(launcher: list[str]) -> dict[str, str]:
        return dict(re.findall(r"^((?:FI_|MPIR_CVAR_|OMPI_MCA_)\w+)=(.*)", run([*launcher, "-n", "1", "env"], 60), re.M))

    plain = variables([mpi.launcher])
    own = {name: "" if at % 2 else "^own" for at, name in enumerate(sorted(variables(mpi.by_recipe()).keys() - plain.keys()))}
    require(len(own) >= 3, "the recipe sets fewer variables than its manual page", str(own))
    own["FI_PROVIDER_PATH"] = f"/nowhere:{os.environ['FI_PROVIDER_PATH']}"
    kept = variables(mpi.by_recipe(*(f"{name}={value}" for name, value in own.items())))
    require(own.items() <= kept.items(), f"the user set {own}", str(kept))
    return f"{len(own)} variables"


def judge_hpcc(run_it: Callable[[], str]) -> str:
    shutil.copy("/usr/share/doc/hpcc/examples/_hpccinf.txt", "hpccinf.txt")
    Path("hpccoutf.txt").unlink(missing_ok=True)
    note, results = run_it(), Path("hpccoutf.txt").read_text()
    require("\nSuccess=1\n" in results and "\nCommWorldProcs=4\n" in results, "HPCC does not report success", results)
    return f"Success=1, {note}"


def hpcc(debian: Mpi, transport: str) -> str:
    return judge_hpcc(lambda: forced(debian, transport, 4, ["hpcc"], 150)[1])


def on_network(case: dict, command: list[str]) -> str:
    problem, output = netcases.fault(case, lambda _case, _scratch: [CONTAINED + ["sh", "-c", '"$@" || exit 1', "-", *command]])
    require(problem is None, str(problem), output)
    return output


def settings_of(case: dict) -> list[str]:
    names = {"transports": "TRANSPORTS", "include": "TCP_IF_INCLUDE", "timeout": "CONNECT_TIMEOUT"}
    return [f"WEFTLINE_{names[key]}={value}" for key, value in ({"transports": "tcp"} | case).items() if key in names]


def debian_hosts(case: dict) -> list[str]:
    """The launcher's options for ranks on the hosts of a case."""
    agent = ["--mca", "plm_rsh_agent", str(CASES / "on-host")]
    return [*agent, "--mca", "oob_tcp_if_include", "10.0.0.0/24", "--host", ",".join(case["ranks"])]


def windows_across_hosts(debian: Mpi, case: dict) -> str:
    mpirun = [*debian.by_recipe(*settings_of(case)), *debian_hosts(case), "-n", "4", netcases.AS_USER, compiled(DEBIAN, "windows")]
    output = on_network({key: case[key] for key in case.keys() - {"carries"}}, netcases.as_root_on_host("a", *mpirun))
    for seen, count in [("2 ranks on its host", 4), ("in the shared window", 4), ("through MPI_Win_", 8)]:
        require(output.count(seen) == count, f"not every rank says {seen!r}", output)
    return ""


def hpcc_across_hosts(debian: Mpi, case: dict) -> str:
    mpirun = [*debian.all_on_weftline("WEFTLINE_LOG=info", *settings_of(case)), *debian_hosts(case)]

    def run_it() -> str:
        output = on_network(case, netcases.as_root_on_host("a", *mpirun, "-n", "4", netcases.AS_USER, "hpcc"))
        require(sum(set(carried(line)) == {"shm", "tcp"} for line in output.splitlines()) == 4, "a rank lacks a transport", output)
        return "on both rails"

    return judge_hpcc(run_it)


def network(mpich: Mpi, case: dict) -> str:
    """MPICH's ranks keep the socket to their launcher in any namespace, so the launcher needs no network."""
    if mpich.route == "ucx" and "refuses" in case:
        # UCP's addresses are whole, and hold the hints for which libfabric's 64 bytes have no room.
        case = {key: case[key] for key in case.keys() - {"refuses", "timeout"}} | {"carries": ["lan"]}
    program = [compiled(mpich, "flow"), *case.get("program", "pairs 8 4000000").split()]
    ranks = [word for host in case["ranks"] for word in [":", "-n", "1", *netcases.on_host(host, *program)]]
    on_network(case, [*mpich.all_on_weftline(*settings_of(case)), *ranks[1:]])
    return ""


def all_to_all(mpi: Mpi, ranks: int, *arguments: str) -> str:
    """Every pair must be on shared memory, although TCP is there to fall to."""
    # Each rank has a log of its own, since Open MPI cuts the lines of many ranks into each other.
    for log in run_ranks(mpi.all_on_weftline("WEFTLINE_LOG=info"), ranks, [compiled(mpi, "all_to_all"), *arguments], 600):
        require("warning" not in log and "tcp" not in log, "not every pair is on shared memory", log)
        require(re.search(rf"shm carried [^;]* on {ranks - 1} lanes", log), "a rank has not met every other", log)
    return ""


def waiting_across_hosts(mpich: Mpi, case: dict) -> str:
    ranks = [word for host in "ab" for word in [":", "-n", "16", *netcases.on_host(host, compiled(mpich, "all_to_all"), "6")]]
    on_network({"links": case["links"], "ranks": ["a", "b"], "seconds": 120}, [*mpich.all_on_weftline(), *ranks[1:]])
    return ""


def other_mpich_is_refused() -> str:
    folder = Path(tempfile.mkdtemp(dir=os.getcwd()))
    for name, says in [("mpiexec", "HYDRA build details:"), ("mpichversion", "MPICH Device:    ch3:nemesis")]:
        (folder / name).write_text(f"#!/bin/sh\necho '{says}'\n")
        (folder / name).chmod(0o755)
    (code,), output = netcases.run_all([[*Mpi(str(folder / "mpiexec"), ()).by_recipe(), "-n", "2", "true"]], 60)
    require(code == 2 and "ch3:nemesis" in output, "a ch3 MPICH was not refused", output)
    return ""


def check(weftline: str, launcher: list[str]) -> str:
    """The job is large enough for its addresses to travel along the tree. Then one rank fails while the others sleep."""
    ranks = [*launcher, "-n", "9", netcases.AS_USER]
    output = run([*ranks, weftline, "check", "--bytes", "1MiB"], 60)
    require("9 ranks on 1 host" in output and "ok: 36 pairs" in output, "the ranks did not form one job", output)
    one_fails = f'{weftline} check --bytes 1k --json >/dev/full; status=$?; [ $status = 0 ] && exec sleep 600; exit $status'
    (code,), output = netcases.run_all([[*CONTAINED, *ranks, "sh", "-c", one_fails]], 60)
    require(code, "a failing rank did not end the job", output)
    return ""


def check_under_slurm(weftline: str, plugin: str) -> str:
    folder = tempfile.mkdtemp(dir=os.getcwd())
    Path(folder, "slurm.conf").write_text(SLURM.format(folder))
    # The cluster starts anew for each job, and must find neither the state nor the PMIx folder of the last one.
    start = 'hostname localhost; slurmctld -D -c >/dev/null 2>&1 & slurmd -D -c >/dev/null 2>&1 & '
    start += 'until sinfo -h -o %t 2>/dev/null | grep -qx idle; do sleep 0.2; done; "$@"'
    cluster = ["unshare", "--uts", "env", f"SLURM_CONF={folder}/slurm.conf", "sh", "-c", start, "-"]
    return check(weftline, [*cluster, "srun", "--overcommit", f"--mpi={plugin}"])


def fabtest(program: str, arguments: str, paired: bool) -> str:
    command = f"{program} -p weftline {arguments}"
    both = f"{command} -s 127.0.0.1 & sleep 0.5; {command} -s 127.0.0.1 127.0.0.1 && wait $!"
    run(["sh", "-c", both if paired else command], 60)
    return ""


Case = tuple[str, Callable[[], str]]


def cases_of_one_mpi(args: argparse.Namespace, name: str, mpi: Mpi) -> Iterator[Case]:
    networks = tomllib.loads((CASES / "networks.toml").read_text())
    cluster, family = networks.pop("hpcc"), name.split("-")[0]
    suites = {"whole": mpi4py_suite.WHOLE, "messages": mpi4py_suite.MESSAGES, "windows": mpi4py_suite.WINDOWS}
    if name == "openmpi":
        del suites["whole"]
    for transport in ["shm", "tcp"]:
        for suite, tests in suites.items() if args.mpi4py and family != "debian" else []:
            # The parts are for a quick look, and the whole is for two ranks and for four.
            for ranks in [2, 4] if suite == "whole" or "whole" not in suites else [2]:
                run_suite = partial(mpi4py_suite.mpi4py, args.mpi4py, args.baseline, mpi, tests, transport, ranks)
                yield f"mpi4py-{name}-{suite}-{transport}-{ranks}", run_suite
        for program in ["flood 300000 400", "flood 1000000 8", "reverse 50000 8", "reverse 50000 100"]:
            yield f"flow-{name}-{transport}-{program.replace(' ', '-')}", partial(flow, mpi, transport, program)
        yield f"any-source-{name}-{transport}", partial(flow, mpi, transport, "anyone 200 8", 3)
        if family == "debian":
            yield f"hpcc-{name}-{transport}", partial(hpcc, mpi, transport)
    yield f"all-to-all-{name}", partial(all_to_all, mpi, 96)
    yield f"waiting-{name}", partial(all_to_all, mpi, 24, "4")
    yield f"pending-{name}", partial(flow, mpi, "shm", "pending 400000 4")
    yield f"recipe-{name}-changes-nothing-seen", partial(recipe_changes_nothing_seen, mpi)
    for hang in inspect_suites.HANGS:
        yield f"inspect-{name}-{hang}", partial(inspect_suites.names_the_cause, mpi, hang)
    yield f"inspect-{name}-healthy", partial(inspect_suites.healthy, mpi)
    yield f"inspect-{name}-reports-unasked", partial(inspect_suites.reports_unasked, mpi)
    if mpi.route == "libfabric":
        yield f"recipe-{name}-keeps-variables", partial(recipe_keeps_variables, mpi)
        yield f"check-{name}", partial(check, f"{args.build}/weftline", [mpi.launcher])
    else:
        yield f"recipe-{name}-never-runs-on-ucx", partial(ucp_suites.never_runs_on_ucx, mpi)
        yield f"recipe-{name}-serves-a-script", partial(ucp_suites.env_serves_a_script, mpi)
    for program in ["pairs 4 300000", "anyone 200 8"] if args.verbs else []:
        yield f"verbs-{name}-{program.replace(' ', '-')}", partial(flow, mpi, "verbs", program, 3, 400)
    if family == "debian":
        yield f"recipe-{name}-windows-across-hosts", partial(windows_across_hosts, mpi, cluster)
        yield f"hpcc-{name}-across-hosts", partial(hpcc_across_hosts, mpi, cluster)
    if family == "mpich":
        yield f"inspect-{name}-across-hosts", partial(inspect_suites.across_hosts, mpi, cluster)
        yield f"network-{name}-waiting-across-hosts", partial(waiting_across_hosts, mpi, cluster)
        for title, case in networks.items():
            yield f"network-{name}-{title}", partial(network, mpi, case)


def cases(args: argparse.Namespace) -> Iterator[Case]:
    weftline = f"{args.build}/weftline"
    mpis = {name: Mpi.under(prefix) for name, prefix in [("mpich", args.mpich), ("openmpi", args.openmpi)] if prefix}
    mpis["debian"] = DEBIAN
    over_ucp = {f"{name}-ucp": replace(mpi, route="ucx") for name, mpi in mpis.items()}
    for name, mpi in (mpis | over_ucp).items():
        yield from cases_of_one_mpi(args, name, mpi)
    for transport in ["shm", "tcp"]:
        yield f"openshmem-debian-{transport}", partial(ucp_suites.openshmem, over_ucp["debian-ucp"], transport)
        if openmpi := over_ucp.get("openmpi-ucp"):
            yield f"openshmem-openmpi-{transport}", partial(ucp_suites.openshmem, openmpi, transport)
            yield f"perftest-{transport}", partial(ucp_suites.perftest, args.openmpi, transport)
            yield f"ucc-is-used-{transport}", partial(ucp_suites.ucc_is_used, openmpi, transport)
        if openmpi and args.mpi4py:
            with_ucc = replace(openmpi, settings=ucp_suites.WITH_UCC)
            suite = partial(mpi4py_suite.mpi4py, args.mpi4py, args.baseline, with_ucc, mpi4py_suite.COLLECTIVES)
            yield f"ucc-mpi4py-{transport}", partial(suite, transport, 3)
    yield "inspect-only-its-user-may-ask", partial(inspect_suites.only_its_user_may_ask, over_ucp["debian-ucp"])
    yield "installation", partial(ucp_suites.installation, list(mpis.values()))
    yield "recipe-refuses-another-mpich", other_mpich_is_refused
    for plugin in ["pmi2", "pmix"]:
        yield f"slurm-{plugin}", partial(check_under_slurm, weftline, plugin)
    fabtests = {
        "functional/fi_rdm_tagged_peek": "",
        "benchmarks/fi_rdm_tagged_pingpong": "-I 10 -S 65536",
        "functional/fi_multi_recv": "-e rdm",
        "functional/fi_unexpected_msg": "-e rdm",
        "functional/fi_recv_cancel": "-e rdm",
        "unit/fi_cq_test": "",
        "unit/fi_av_test": "-g 127.0.0.1 -n 1 -s 127.0.0.1",
    }
    for path, arguments in fabtests.items() if args.fabtests else []:
        yield f"fabtests-{Path(path).name}", partial(fabtest, f"{args.fabtests}/{path}", arguments, "unit" not in path)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--build", required=True, type=os.path.abspath, help="the folder with both libraries and the command")
    parser.add_argument("--mpich", type=os.path.abspath)
    parser.add_argument("--openmpi", type=os.path.abspath)
    parser.add_argument("--mpi4py", type=os.path.abspath, help="its unpacked source")
    parser.add_argument("--fabtests", type=os.path.abspath, help="the folder in which they were built")
    parser.add_argument("--verbs", action="store_true", help="the libraries have that feature, and ci/rxe-vm has run before")
    parser.add_argument("--baseline", action="store_true", help="also require that mpi4py skips no more than on the stock stack, given a core for each rank")
    parser.add_argument("--list", action="store_true")
    parser.add_argument("patterns", nargs="*", default=["*"])
    args = parser.parse_args()
    every = dict(cases(args))
    if args.list:
        print(*every, sep="\n")
        return 0
    if unknown := [pattern for pattern in args.patterns if not fnmatch.filter(every, pattern)]:
        parser.error(f"with these options no case matches {unknown}")
    chosen = [name for name in every if any(fnmatch.fnmatch(name, pattern) for pattern in args.patterns)]
    netcases.isolate()
    # Launchers and libfabric's tcp provider want a device besides lo.
    netcases.sh("ip link add eth0 up type veth peer name far && ip link set far up && ip address add 10.0.0.1/24 dev eth0")
    os.environ.update(CROWDED, FI_PROVIDER_PATH=args.build, PATH=f"{args.build}:{os.environ['PATH']}")
    failed = 0
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for name in chosen:
            start = time.monotonic()
            try:
                verdict, note = "ok  ", every[name]()
            except Failure as failure:
                verdict, note, failed = "FAIL", str(failure), failed + 1
            print(f"{verdict} {name} ({time.monotonic() - start:.0f} s) {note}", flush=True)
    print(f"{len(chosen) - failed} of {len(chosen)} cases hold")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
