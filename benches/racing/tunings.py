"""The settings with which each stack runs."""

from pathlib import Path

from .rows import KIB

Settings = dict[str, str]


def prefixed(prefix: str, **values: object) -> Settings:
    return {prefix + name: str(value) for name, value in values.items()}


UCX_SHM, UCX_TCP = prefixed("UCX_", TLS="sm"), prefixed("UCX_", TLS="tcp", NET_DEVICES="lo")
UCX_SEGMENTS = prefixed("UCX_TCP_", TX_SEG_SIZE="256K", RX_SEG_SIZE="256K")
UCX_FIFO = prefixed("UCX_MM_", FIFO_SIZE=256, SEG_SIZE="33K")
MPI_SHM = prefixed("OMPI_MCA_", pml="ob1", btl="sm,self")
MPI_TCP = prefixed("OMPI_MCA_", pml="ob1", btl="tcp,self", btl_tcp_if_include="lo")
FABRIC_SHM = prefixed("FI_", PROVIDER="shm", SHM_TX_SIZE=8192, SHM_RX_SIZE=8192)
FABRIC_TCP = prefixed("FI_", PROVIDER="tcp", TCP_IFACE="lo", TCP_MAX_SAVED=8192)
# Every tuning of a stack runs, and a row counts its best.
TUNINGS: dict[tuple[str, str], dict[str, Settings]] = {
    ("UCX", "shm"): {
        "default": UCX_SHM,
        "large FIFO": UCX_SHM | UCX_FIFO,
        "all eager": UCX_SHM | UCX_FIFO | {"UCX_RNDV_THRESH": "inf"},
    },
    ("UCX", "tcp"): {
        "default": UCX_TCP,
        "large segments": UCX_TCP | UCX_SEGMENTS,
        "all eager": UCX_TCP | UCX_SEGMENTS | {"UCX_RNDV_THRESH": "inf"},
    },
    ("Open MPI", "shm"): {
        "default": MPI_SHM,
        "large eager": MPI_SHM | prefixed("OMPI_MCA_btl_sm_", eager_limit=33 * KIB, max_send_size=64 * KIB, fbox_size=64 * KIB),
        "two copies": MPI_SHM | {"OMPI_MCA_smsc": "^cma"},
    },
    ("Open MPI", "tcp"): {
        "default": MPI_TCP,
        "large eager": MPI_TCP | prefixed("OMPI_MCA_btl_tcp_", eager_limit=1200 * KIB, max_send_size=1200 * KIB),
    },
    ("libfabric", "shm"): {
        "default": {"FI_PROVIDER": "shm"},
        "deep queues": FABRIC_SHM,
        "two copies": FABRIC_SHM | {"FI_SHM_DISABLE_CMA": "1"},
    },
    ("libfabric", "tcp"): {
        "default": FABRIC_TCP,
        "large buffers": FABRIC_TCP | prefixed("FI_TCP_", STAGING_SBUF_SIZE=64 * KIB, PREFETCH_RBUF_SIZE=64 * KIB),
    },
}

MPI_OVER_UCX = prefixed("OMPI_MCA_", pml="ucx", btl="self", pml_ucx_tls="any", pml_ucx_devices="any") | {"UCX_NET_DEVICES": "lo"}
MPI_OVER_LIBFABRIC = prefixed("OMPI_MCA_", pml="cm", mtl="ofi", btl="self")
# The stacks below one Open MPI, at their defaults, as MPI users meet them.
UNDER_MPI: dict[str, dict[str, Settings]] = {
    "shm": {"Open MPI": MPI_SHM, "UCX": MPI_OVER_UCX | {"UCX_TLS": "sm,self"}},
    "tcp": {
        "Open MPI": MPI_TCP,
        "UCX": MPI_OVER_UCX | {"UCX_TLS": "tcp,self"},
        "libfabric": MPI_OVER_LIBFABRIC | {"OMPI_MCA_opal_common_ofi_provider_include": "tcp"},
    },
}
# What each route loads, beside the command.
ROUTE_LIBRARIES = {"ucp": "libweftline_ucp.so", "ofi": "libweftline_fi.so"}
# weftline's driver for the collectives, which also lies beside the command.
COLLECTIVES_DRIVER = "race-collectives"
UCX_RAILS = prefixed("UCX_", TLS="tcp", NET_DEVICES="eth0,eth1", MAX_RNDV_RAILS=2)
RAILS_TUNINGS = {"default": UCX_RAILS, "large segments": UCX_RAILS | UCX_SEGMENTS}
VERBS_TUNINGS: dict[str, Settings] = {"default": {}, "writes": {"UCX_RNDV_SCHEME": "put_zcopy"}, "all eager": {"UCX_RNDV_THRESH": "inf"}}


def forced(**values: int) -> Settings:
    return prefixed("OMPI_MCA_coll_tuned_", use_dynamic_rules=1, **values)


# The algorithms that Open MPI runs beside its own choice. On two ranks, its others send the same messages as one of these.
MPI_BROADCASTS = {"one message": forced(bcast_algorithm=1), "pipeline": forced(bcast_algorithm=3, bcast_algorithm_segmentsize=32 * KIB)}
MPI_ALGORITHMS: dict[str, dict[str, Settings]] = {
    "barrier": {},
    "allreduce": {
        "recursive doubling": forced(allreduce_algorithm=3),
        "segmented ring": forced(allreduce_algorithm=5, allreduce_algorithm_segmentsize=256 * KIB),
        "Rabenseifner": forced(allreduce_algorithm=6),
    },
    "broadcast": MPI_BROADCASTS,
    "broadcast-stream": MPI_BROADCASTS,
}


def mpi_collectives(test: str, medium: str) -> dict[str, Settings]:
    """Each algorithm over each tuning of Open MPI's transports and over UCX, and its other components for collectives."""
    over_ucx = UNDER_MPI[medium]["UCX"]
    transports = TUNINGS["Open MPI", medium] | {"UCX": over_ucx}
    tunings = transports | {
        f"{transport}, {algorithm}": below | above for transport, below in transports.items() for algorithm, above in MPI_ALGORITHMS[test].items()
    }
    tunings["UCC"] = over_ucx | prefixed("OMPI_MCA_coll_ucc_", enable=1, priority=100)
    if medium == "shm":
        tunings["coll sm"] = MPI_SHM | {"OMPI_MCA_coll_sm_priority": "100"}
    return tunings


def through_route(route: str, medium: str, folder: Path) -> Settings:
    """What puts weftline below Open MPI. `folder` holds its libraries."""
    own = {"WEFTLINE_TRANSPORTS": medium}
    if route == "ucp":
        return UNDER_MPI[medium]["UCX"] | own | {"LD_PRELOAD": str(folder / ROUTE_LIBRARIES[route])}
    return MPI_OVER_LIBFABRIC | own | {"OMPI_MCA_opal_common_ofi_provider_include": "weftline", "FI_PROVIDER_PATH": str(folder)}
