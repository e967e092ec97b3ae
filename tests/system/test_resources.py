import pytest

from fsdpqlora.system.resources import free_memory, usable_cores

MIB = 2**20
VERSION_2 = {
    "proc/self/cgroup": "0::/job/step",
    "sys/fs/cgroup/job/step/memory.max": "max",
    "sys/fs/cgroup/job/memory.max": 100 * MIB,
    "sys/fs/cgroup/job/memory.current": 60 * MIB,
    "sys/fs/cgroup/job/memory.stat": f"anon 1\nactive_file {10 * MIB}\ninactive_file {20 * MIB}",
    "sys/fs/cgroup/job/cpu.max": "50000 100000",
}
VERSION_1 = {
    "proc/self/cgroup": "5:memory:/docker/abc\n4:cpu,cpuacct:/docker/abc",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 100 * MIB,
    "sys/fs/cgroup/memory/memory.usage_in_bytes": 60 * MIB,
    "sys/fs/cgroup/memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {30 * MIB}",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 100000,
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2], ids=["v1", "v2"])
def test_a_containers_limits_count_and_its_cached_files_do_not(tmp_path, files):
    assert free_memory(tmp_path) > 100 * MIB
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert (free_memory(tmp_path), usable_cores(tmp_path)) == (70 * MIB, 1)
