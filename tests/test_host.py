"""What nnjit reads about the machine, on mock machines."""

import os
import sys

import pytest

from nnjit import host

V1, V2 = "cgroup cgroup rw,cpu,cpuacct", "cgroup2 cgroup2 rw,nsdelegate"


@pytest.fixture
def cores(tmp_path, monkeypatch):
    """The usable cores of 16, given a hierarchy, its quotas in cores, and the part that is mounted."""

    def cores(kind, group, quotas, root="/"):
        mount = tmp_path / "control groups"
        for name, quota in quotas.items():
            (folder := mount / name).mkdir(parents=True, exist_ok=True)
            if kind == V2:
                (folder / "cpu.max").write_text(f"{int(quota * 50_000) or 'max'} 50000\n")
            else:
                (folder / "cpu.cfs_quota_us").write_text(f"{int(quota * 50_000) or -1}\n")
                (folder / "cpu.cfs_period_us").write_text("50000\n")
        groups = f"0::{group}\n" if kind == V2 else f"3:cpuset:/\n2:cpu,cpuacct:{group}\n0::/elsewhere\n"
        (tmp_path / "cgroup").write_text(groups)
        escaped = str(mount).replace(" ", r"\040")
        (tmp_path / "mountinfo").write_text(
            "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
            "29 22 0:25 / /absent rw - cgroup cgroup rw,cpuset\n"
            f"30 22 0:26 {root} {escaped} rw,nosuid shared:4 - {kind}\n"
        )
        return host.usable_cores()

    monkeypatch.setattr(host, "_PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    return cores


@pytest.mark.skipif(sys.platform == "win32", reason="its paths are POSIX's")
@pytest.mark.parametrize("kind", [V1, V2], ids=["v1", "v2"])
@pytest.mark.parametrize(
    ("group", "quotas", "root", "expected"),
    [
        pytest.param("/", {".": 2}, "/", 2, id="a container"),
        pytest.param("/a.slice/b.service", {"a.slice": 0, "a.slice/b.service": 2.5}, "/", 3, id="a service"),
        pytest.param("/a/b/c", {"a": 6, "a/b": 4, "a/b/c": 8, "a/d": 1}, "/", 4, id="the least above"),
        pytest.param("/docker/id/a", {".": 6, "a": 3}, "/docker/id", 3, id="a mounted part"),
        pytest.param("/../a", {".": 5, "../a": 1}, "/", 5, id="outside the namespace"),
        pytest.param("/a:b", {"a:b": 0.1}, "/", 1, id="under one core"),
        pytest.param("/a", {"a": 64}, "/", 16, id="more than there are"),
        pytest.param("/a", {".": 0, "a": 0}, "/", 16, id="no quota"),
    ],
)
def test_a_quota_limits_the_cores(cores, kind, group, quotas, root, expected):
    assert cores(kind, group, quotas, root) == expected


def test_a_system_without_control_groups(cores):
    assert host.usable_cores() == 16


M1_PRO = {
    "hw.l1dcachesize": 64 << 10,
    "hw.l2cachesize": 4 << 20,
    "hw.perflevel0.l1dcachesize": 128 << 10,
    "hw.perflevel0.l2cachesize": 12 << 20,
    "hw.perflevel0.cpusperl2": 3,
    "hw.perflevel0.logicalcpu": 6,
    "hw.perflevel0.physicalcpu": 6,
}
INTEL = {"hw.l1dcachesize": 48 << 10, "hw.l2cachesize": 256 << 10}
INTEL_WITH_LEVELS = {
    "hw.perflevel0.l1dcachesize": 48 << 10,
    "hw.perflevel0.l2cachesize": 256 << 10,
    "hw.perflevel0.cpusperl2": 2,
    "hw.perflevel0.logicalcpu": 12,
    "hw.perflevel0.physicalcpu": 6,
}


@pytest.mark.parametrize(
    ("values", "l1", "l2"),
    [
        (M1_PRO, 128 << 10, 4 << 20),
        (INTEL | INTEL_WITH_LEVELS, 48 << 10, 256 << 10),
        (INTEL, 48 << 10, 256 << 10),
    ],
    ids=["M1 Pro", "Intel", "Intel before macOS 12"],
)
def test_a_mac_has_the_caches_of_one_performance_core(monkeypatch, values, l1, l2):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.setattr(host, "_sysctl", lambda name: values.get(name, 0))
        assert host.host_caches.__wrapped__() == host.Caches(l1, l2)


@pytest.mark.skipif(host.ARCHITECTURE != "x86_64", reason="other processors ask the system")
def test_the_features_are_those_that_llvm_finds():
    from llvmlite import binding

    reported = {name for name, is_present in binding.get_host_cpu_features().items() if is_present}
    usable = host.X86_FEATURES.keys() - (set() if host._may_use_tiles() else host._AMX)
    assert host._x86_features() == reported & usable
