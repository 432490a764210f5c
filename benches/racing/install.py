"""Getting the peers from conda-forge, and building their drivers."""

import json
import shutil
import subprocess
from pathlib import Path

BENCHES = Path(__file__).resolve().parent.parent
PACKAGES = {"UCX": "ucx", "Open MPI": "openmpi", "libfabric": "libfabric"}
LIBRARIES = {"ucx": ["-lucp", "-lucs"], "counts": ["-lucp", "-lucs", "-rdynamic"], "mpi": ["-lmpi"], "fabric": ["-l:libfabric.so.1"]}


def peers(prefix: Path) -> dict[str, str]:
    """Installs the peers unless `prefix` has them, and returns their versions."""
    if not (prefix / "bin/ucx_perftest").exists():
        if prefix.exists() or not shutil.which("micromamba"):
            raise SystemExit(f"{prefix} has no bin/ucx_perftest: name a conda prefix with the peers, or a new one with micromamba on PATH")
        command = ["micromamba", "create", "-y", "-q", "-p", str(prefix), "--override-channels", "-c", "conda-forge"]
        subprocess.run([*command, *PACKAGES.values()], check=True)
    records = [json.loads(path.read_text()) for name in PACKAGES.values() for path in prefix.glob(f"conda-meta/{name}-[0-9]*.json")]
    versions = {record["name"]: record["version"] for record in records}
    return {peer: versions.get(name, "") for peer, name in PACKAGES.items()}


def build(name: str, prefix: Path, into: Path) -> Path:
    """Builds a peer's driver, `counts`, `floor` or `placement`, and returns the program."""
    if name == "fabric" and not any((place / "include/rdma/fabric.h").exists() for place in (prefix, Path("/usr"), Path("/usr/local"))):
        raise SystemExit("conda-forge's libfabric has no headers: install libfabric-dev")
    arguments = ["floor.c" if name == "floor" else f"drivers/{name}.c"]
    if name in LIBRARIES:
        link = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib,-rpath-link,{prefix}/lib"]
        arguments += [*([] if name == "counts" else ["drivers/patterns.c"]), *link, *LIBRARIES[name]]
    subprocess.run(["cc", "-O2", "-flto", "-Wall", "-o", into / name, *arguments], cwd=BENCHES, check=True)
    return into / name
