"""Connecting the processes of a distributed run."""

import jax

from ovs_jax.core.distributed import processes
from ovs_jax.core.errors import UserError, check_integer


def join(
    coordinator: str | None, count: int | None, index: int | None, *, detect: bool = False
) -> None:
    """Connects this process to the others of its run. Call it before anything uses JAX.

    Args:
        coordinator: HOST:PORT, at which process 0 listens.
        count: The number of processes.
        index: The index of this process, from 0.
        detect: Whether JAX detects the omitted arguments from the cluster. TPU pods require it.
    """
    host, _, port = (coordinator or "").rpartition(":")
    if not detect:
        if not (host and port.isdigit()):
            raise UserError(f"coordinator is {coordinator!r}; it must have the form HOST:PORT.")
        check_integer("processes", count, 1, 2**20)
        check_integer("process_id", index, 0, (count or 1) - 1)
    jax.config.update("jax_enable_preemption_service", False)  # It would intercept SIGTERM.
    jax.distributed.initialize(
        coordinator,
        count,
        index,
        cluster_detection_method=None if detect else "deactivate",
        coordinator_bind_address=coordinator if host in ("localhost", "127.0.0.1") else None,
        heartbeat_timeout_seconds=processes.TIMEOUT_SECONDS,
        shutdown_timeout_seconds=processes.TIMEOUT_SECONDS,
    )
    processes.all_gather(None)  # CPUs connect at the first collective, with a 30 s timeout.
