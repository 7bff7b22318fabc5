"""MoRI's symmetric heap: one for the process, started by the first router and ended at exit."""

import atexit
import logging
import os
import re
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from rtp_llm_mori.comm.coordinator import Coordinator
from rtp_llm_mori.comm.heartbeat import with_heartbeat
from rtp_llm_mori.comm.timeout import device_guard, synchronize
from rtp_llm_mori.comm.watchdog import Watchdog
from rtp_llm_mori.routers.mori import library
from rtp_llm_mori.routers.mori.buffers import MIB, Buffers
from rtp_llm_mori.routers.mori.launch_config import MODE_VARIABLE
from rtp_llm_mori.routers.mori.requirements import why_it_did_not_compile
from rtp_llm_mori.routers.mori.timeouts import call_mori

_log = logging.getLogger(__name__)

SIZE_VARIABLE = "MORI_SHMEM_HEAP_SIZE"
_SPARE = 1024 * MIB  # for later routers, since a heap cannot grow
_GRACE_S = 5.0  # how long an exit after an error waits for the device


class _Lease(NamedTuple):
    op: Any
    coordinator: Coordinator
    size: int


class MoriEPWrapper:
    """Owns the heap and every op on it.

    A rank finds a peer's buffer at the offset of its own, so all ranks must allocate and free alike.
    An op frees its buffers when its last reference goes, so routers get only weak ones.
    """

    def __init__(self) -> None:
        self._owner: tuple[list[int], torch.device] | None = None  # the global ranks, and this one's device
        self._started_here = False
        self._leases: list[_Lease] = []
        self._opened = 0
        self._alive: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def open(self, buffers: Buffers, coordinator: Coordinator) -> Any:
        """A new op. Collective: MoRI makes every process of the job wait here for all the others."""
        import mori.jit.core
        import mori.ops

        device, config = buffers.case.hardware.device, buffers.op_config()
        owner = (dist.get_process_group_ranks(coordinator.group) if coordinator.group else [0], device)
        with coordinator.all_or_none("preparing MoRI"):
            running = self._is_running_for(owner, coordinator)
            size = None if running else _heap_size(buffers)
            self._reclaim(device, coordinator)
        with with_heartbeat(coordinator, "compiling MoRI's kernels"):
            if mori.ops.dispatch_combine.warmup_jit_kernels(config.kernel_type) is None:
                raise RuntimeError(f"MoRI could not compile its kernels: {why_it_did_not_compile()}")
            mori.jit.core.compile_genco("shmem_kernels")  # now, so that it does not count against timeout_s
        state = {"MoRI's version": library.version(), "whether MoRI's heap has started": running}
        if buffers.nodes > 1:  # it caps an op's queue pairs, and combine waits for a signal on each
            state["MORI_NUM_QP_PER_PE"] = os.environ.get("MORI_NUM_QP_PER_PE")
        coordinator.agree(
            "MoRI's heap", state | {SIZE_VARIABLE: size, "the MoRI routers still open": sorted(self._alive)}
        )
        if size:
            self._start(size, device, coordinator)
        if self._owner is None:
            self._owner = owner
            # The watchdog starts now, because Python 3.12 starts no thread once it is exiting.
            atexit.register(self._shut_down, device, Watchdog(device, coordinator.rank, coordinator.timeout_s))
            if coordinator.rank == 0 and (found := library.version()) != library.TESTED_VERSION:
                _log.warning(f"MoRI {found} is untested (only {library.TESTED_VERSION} is); run `rtp-llm-mori check`")
        with coordinator.all_or_none("finding room in MoRI's heap"):
            self._check_room(buffers)
        self._opened += 1
        # In AUTO mode an op would ignore the launch config that it is given.
        with _environment(MODE_VARIABLE, "MANUAL"):
            op = call_mori("building MoRI's buffers", lambda: mori.ops.EpDispatchCombineOp(config), device, coordinator)
        self._leases.append(_Lease(op, coordinator, buffers.heap_bytes))
        self._alive[self._opened] = op
        return weakref.proxy(op)

    def release(self, coordinator: Coordinator, device: torch.device) -> None:
        """Free one factory's ops. No rank may be using them."""
        with device_guard(device):
            self._leases = [lease for lease in self._leases if lease.coordinator is not coordinator]

    def _is_running_for(self, owner: tuple[list[int], torch.device], coordinator: Coordinator) -> bool:
        import mori.shmem

        if self._owner and self._owner != owner:
            raise ValueError(
                f"MoRI's heap serves ranks {self._owner[0]} on {self._owner[1]} and a process has only one, "
                f"so it cannot serve ranks {owner[0]} on {owner[1]}; use the same group, or turn use_mori_ep off"
            )
        failed_to_start, finalised = self._started_here and not self._owner, self._owner and not _is_running()
        if failed_to_start or finalised:
            raise RuntimeError("MoRI's heap has failed or ended, and cannot safely start twice; start a new process")
        if not _is_running():
            return False
        rank, size = mori.shmem.shmem_mype(), mori.shmem.shmem_npes()
        if (rank, size) != (coordinator.rank, coordinator.size):
            raise ValueError(
                f"the host started MoRI's heap as rank {rank} of {size}, and this factory is rank {coordinator.rank} "
                f"of {coordinator.size}; give the factory the group that the heap was started with"
            )
        return True

    def _reclaim(self, device: torch.device, coordinator: Coordinator) -> None:
        """Free what factories that ended in an error left behind."""
        if ended := [lease.coordinator for lease in self._leases if lease.coordinator.ended]:
            call_mori("waiting for an earlier factory's kernels", lambda: synchronize(device), device, coordinator)
            for each in ended:
                self.release(each, device)

    def _start(self, size: int, device: torch.device, coordinator: Coordinator) -> None:
        import mori.shmem

        with coordinator.all_or_none("making MoRI's unique id"):
            mine = mori.shmem.shmem_get_unique_id().hex() if coordinator.rank == 0 else None
        unique_id = bytes.fromhex(coordinator.exchange("MoRI's unique id", mine)[0])

        def start() -> None:
            if mori.shmem.shmem_init_attr(
                mori.shmem.MORI_SHMEM_INIT_WITH_UNIQUEID, coordinator.rank, coordinator.size, unique_id
            ):
                raise RuntimeError("MoRI's heap did not start; set MORI_SOCKET_IFNAME to an interface all ranks share")

        self._started_here = True
        with _environment(SIZE_VARIABLE, str(size)):
            call_mori("starting MoRI's heap", start, device, coordinator)

    def _check_room(self, buffers: Buffers) -> None:
        """An op that finds no room ends the process, whereas this allocation only fails."""
        import mori.shmem

        if address := mori.shmem.shmem_malloc(buffers.heap_bytes):
            mori.shmem.shmem_free(address)
            return
        held = sum(lease.size for lease in self._leases)
        host = "" if self._started_here else ", plus what the host keeps there, before the host starts the heap"
        raise ValueError(
            f"MoRI's heap has no room for another {buffers.heap_bytes // MIB} MiB, and cannot grow; "
            f"{_advice(held + buffers.heap_bytes)}{host}"
        )

    def _shut_down(self, device: torch.device, watchdog: Watchdog) -> None:
        import mori.shmem

        # Freeing an op or the heap waits for the device, and a kernel that has lost its peer never ends.
        if self._leases:
            watchdog.wait_at_exit(
                min(_GRACE_S if each.coordinator.ended else each.coordinator.timeout_s for each in self._leases)
            )
        with device_guard(device):
            self._leases.clear()
            if self._started_here and _is_running():
                mori.shmem.shmem_finalize()


HEAP = MoriEPWrapper()


def _is_running() -> bool:
    """MoRI's Python API has no query for this, and those it has crash before the heap starts."""
    import mori.shmem

    return bool(mori.shmem.api._shmem_module_loaded_gpus)


def _heap_size(buffers: Buffers) -> int:
    """For a heap that has yet to start: the user's size, or else what this op needs and some to spare."""
    size, device = buffers.heap_bytes + _SPARE, buffers.case.hardware.device
    if text := os.environ.get(SIZE_VARIABLE):
        if not (parts := re.fullmatch(r"(\d+)(?:([KMG])(?:I?B)?)?", text.strip().upper())):
            raise ValueError(f"{SIZE_VARIABLE} is {text!r}; give a whole number of bytes, K, M or G, such as 6G")
        size = int(parts[1]) * 1024 ** " KMG".index(parts[2] or " ")
        if size < buffers.heap_bytes + MIB:
            raise ValueError(f"{SIZE_VARIABLE} is {text}, which is too small; {_advice(buffers.heap_bytes)}")
    if device.type == "cuda":
        torch.cuda.empty_cache()  # MoRI cannot use what torch has cached
        if size > (free := torch.cuda.mem_get_info(device)[0]):
            raise ValueError(
                f"MoRI's heap would take {size // MIB} MiB and {device} has {free // MIB} MiB free; "
                f"{_advice(buffers.heap_bytes)} and no more than is free"
            )
    return size


def _advice(needed: int) -> str:
    """MoRI keeps a little of the heap for itself."""
    return f"lower max_tokens_per_rank, or set {SIZE_VARIABLE} to at least {needed // MIB + 1}M"


@contextmanager
def _environment(name: str, value: str) -> Iterator[None]:
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        del os.environ[name]
        if before is not None:
            os.environ[name] = before
