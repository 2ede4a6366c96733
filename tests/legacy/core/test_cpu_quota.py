import os

import pytest

from framework.compiler.cpu import threads
from framework.core.cpu_quota import cpu_quota

V2 = "30 25 0:26 {top} /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = (
    "31 25 0:27 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
    "32 25 0:28 {top} /sys/fs/cgroup/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct\n"
    "33 25 0:29 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
)


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def version_2(own, top, quotas):
    files = {f"sys/fs/cgroup/{g}/cpu.max": f"{q or 'max'} 50000\n" for g, q in quotas.items()}
    return files | {"proc/self/cgroup": f"0::{own}\n", "proc/self/mountinfo": V2.format(top=top)}


def version_1(own, top, quotas):
    files = {
        "proc/self/cgroup": f"5:cpuset:/other\n4:cpu,cpuacct:{own}\n0::/other\n",
        "proc/self/mountinfo": V1.format(top=top),
    }
    for group, quota in quotas.items():
        files[f"sys/fs/cgroup/cpu,cpuacct/{group}/cpu.cfs_quota_us"] = f"{quota or -1}\n"
        files[f"sys/fs/cgroup/cpu,cpuacct/{group}/cpu.cfs_period_us"] = "50000\n"
    return files


@pytest.mark.parametrize("version", [version_1, version_2])
@pytest.mark.parametrize(
    ("own", "top", "quotas", "cores"),
    [
        ("/", "/", {".": None}, None),
        ("/", "/", {".": 200_000}, 4),
        ("/", "/", {".": 125_000}, 3),
        ("/", "/", {".": 1_000}, 1),
        ("/pod/app", "/", {"pod": 400_000, "pod/app": 100_000}, 2),
        ("/pod/app", "/", {".": None, "pod": 150_000, "pod/app": 400_000}, 3),
        ("/pod/app", "/", {"pod/app": None, "pod/app/child": 1_000, "other": 1_000}, None),
        ("/docker/1f", "/docker/1f", {".": 100_000}, 2),
        ("/a b:c/job", r"/a\040b:c", {"job": 100_000}, 2),
        ("/elsewhere", "/docker/1f", {".": 100_000}, None),
        ("/../sibling", "/", {".": 100_000}, None),
    ],
)
def test_the_tightest_quota_above_the_process(tmp_path, version, own, top, quotas, cores):
    assert cpu_quota(write(tmp_path, version(own, top, quotas))) == cores


def test_a_system_without_cgroups_has_no_quota(tmp_path):
    assert cpu_quota(tmp_path) is None


@pytest.mark.parametrize(
    ("requested", "quota", "count"), [("", None, 6), ("", 2, 2), ("", 64, 6), ("12", 2, 12)]
)
def test_the_default_thread_count(monkeypatch, requested, quota, count):
    monkeypatch.setenv("OMP_NUM_THREADS", requested)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)), raising=False)
    monkeypatch.setattr(threads, "cpu_quota", lambda: quota)
    assert threads._default_count() == count
