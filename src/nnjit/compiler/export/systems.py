"""What a library needs of each operating system: threads, semaphores, a clock and the number of cores."""

from __future__ import annotations

from abc import ABC, abstractmethod

from nnjit.compiler.llvm.builder import IRBuilder
from nnjit.compiler.llvm.index import Index, Size, differs, less
from nnjit.compiler.llvm.memory import Words

_MEMORY = ("calloc", "malloc", "free")
_PTHREADS = ("pthread_create", "pthread_join", "sched_yield", "clock_gettime")
_AFFINITY_WORDS = 16
_FOREVER = 0xFFFF_FFFF

SEMAPHORE_WORDS = 4


class Caller(IRBuilder, ABC):
    """A function that can call those of the system."""

    @abstractmethod
    def call_import(self, name: str, *arguments: Size) -> Index: ...


class System(ABC):
    """Each method emits calls into `k`. One that makes something gives 0 on failure."""

    triple: str
    imports: tuple[str, ...]
    give_way: str
    """The function that offers this core to other threads."""

    @abstractmethod
    def cores(self, k: Caller) -> Size: ...
    @abstractmethod
    def nanoseconds(self, k: Caller) -> Size: ...
    @abstractmethod
    def start_thread(self, k: Caller, function: Index, argument: Size) -> Size: ...
    @abstractmethod
    def join_thread(self, k: Caller, thread: Index) -> None: ...
    @abstractmethod
    def create_semaphore(self, k: Caller, room: Size) -> Size:
        """Return a semaphore of count 0, which may use the `SEMAPHORE_WORDS` at `room`."""

    @abstractmethod
    def wait(self, k: Caller, semaphore: Index) -> None: ...
    @abstractmethod
    def post(self, k: Caller, semaphore: Index) -> None: ...
    @abstractmethod
    def destroy_semaphore(self, k: Caller, semaphore: Index) -> None: ...


class _Posix(System):
    give_way = "sched_yield"
    monotonic_clock: int

    def nanoseconds(self, k: Caller) -> Size:
        time = Words(k.stack(16).address)
        k.call_import("clock_gettime", self.monotonic_clock, time.address)
        return time[0] * 1_000_000_000 + time[1]

    def start_thread(self, k: Caller, function: Index, argument: Size) -> Size:
        thread = Words(k.stack(8).address)
        error = k.from_int(k.call_import("pthread_create", thread.address, 0, function, argument))
        return k.variable(k.select(differs(error, 0), 0, thread[0]))

    def join_thread(self, k: Caller, thread: Index) -> None:
        k.call_import("pthread_join", thread, 0)


class _Linux(_Posix):
    triple, monotonic_clock = "unknown-linux-gnu", 1
    imports = (
        *_MEMORY, *_PTHREADS, "sem_init", "sem_wait", "sem_post", "sem_destroy", "sched_getaffinity",
        "getauxval", "syscall",
    )  # fmt: skip

    def cores(self, k: Caller) -> Size:
        mask, count = Words(k.stack(8 * _AFFINITY_WORDS).address), [k.variable(0)]
        error = k.from_int(k.call_import("sched_getaffinity", 0, 8 * _AFFINITY_WORDS, mask.address))
        with k.when(less(-1, error), count), k.loop(0, _AFFINITY_WORDS, 1, count) as index:
            bits = k.emit(k.intrinsic("ctpop.i64", "i64", ("i64", mask[index].register.text)))
            count[0] = k.variable(count[0] + Index.of(k, bits))
        return count[0]

    def create_semaphore(self, k: Caller, room: Size) -> Size:
        error = k.from_int(k.call_import("sem_init", room, 0, 0))
        return k.select(differs(error, 0), 0, room)

    def wait(self, k: Caller, semaphore: Index) -> None:
        with k.repeat() as again:  # A signal interrupts it.
            again.append(differs(k.from_int(k.call_import("sem_wait", semaphore)), 0))

    def post(self, k: Caller, semaphore: Index) -> None:
        k.call_import("sem_post", semaphore)

    def destroy_semaphore(self, k: Caller, semaphore: Index) -> None:
        k.call_import("sem_destroy", semaphore)


class _MacOS(_Posix):
    """It has no unnamed POSIX semaphores."""

    triple, monotonic_clock = "apple-macosx11.0.0", 6
    imports = (
        *_MEMORY, *_PTHREADS, "dispatch_semaphore_create", "dispatch_semaphore_wait",
        "dispatch_semaphore_signal", "dispatch_release", "sysconf", "sysctlbyname",
    )  # fmt: skip

    def cores(self, k: Caller) -> Size:
        return k.call_import("sysconf", 58)  # _SC_NPROCESSORS_ONLN

    def create_semaphore(self, k: Caller, room: Size) -> Size:
        return k.call_import("dispatch_semaphore_create", 0)

    def wait(self, k: Caller, semaphore: Index) -> None:
        k.call_import("dispatch_semaphore_wait", semaphore, -1)  # DISPATCH_TIME_FOREVER

    def post(self, k: Caller, semaphore: Index) -> None:
        k.call_import("dispatch_semaphore_signal", semaphore)

    def destroy_semaphore(self, k: Caller, semaphore: Index) -> None:
        k.call_import("dispatch_release", semaphore)


class _Windows(System):
    triple, give_way = "pc-windows-msvc", "SwitchToThread"
    imports = (
        *_MEMORY, "CreateThread", "CreateSemaphoreW", "ReleaseSemaphore", "WaitForSingleObject",
        "CloseHandle", "SwitchToThread", "GetActiveProcessorCount", "GetSystemTimePreciseAsFileTime",
    )  # fmt: skip

    def cores(self, k: Caller) -> Size:
        return k.from_int(k.call_import("GetActiveProcessorCount", 0xFFFF))

    def nanoseconds(self, k: Caller) -> Size:
        time = Words(k.stack(8).address)
        k.call_import("GetSystemTimePreciseAsFileTime", time.address)
        return (time[0] - 116_444_736 * 10**9) * 100  # It counts from 1601, which would overflow.

    def start_thread(self, k: Caller, function: Index, argument: Size) -> Size:
        return k.call_import("CreateThread", 0, 0, function, argument, 0, 0)

    def join_thread(self, k: Caller, thread: Index) -> None:
        self.wait(k, thread)
        k.call_import("CloseHandle", thread)

    def create_semaphore(self, k: Caller, room: Size) -> Size:
        return k.call_import("CreateSemaphoreW", 0, 0, 1 << 30, 0)

    def wait(self, k: Caller, semaphore: Index) -> None:
        k.call_import("WaitForSingleObject", semaphore, _FOREVER)

    def post(self, k: Caller, semaphore: Index) -> None:
        k.call_import("ReleaseSemaphore", semaphore, 1, 0)

    def destroy_semaphore(self, k: Caller, semaphore: Index) -> None:
        k.call_import("CloseHandle", semaphore)


SYSTEMS: dict[str, System] = {"linux": _Linux(), "macos": _MacOS(), "windows": _Windows()}
