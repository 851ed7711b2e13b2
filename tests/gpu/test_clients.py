"""Each process's share, from fdinfo."""

import shutil

from hrrd.gpu.processes import scanner
from tests.gpu.trees import Hang, fdinfo, status, write
from tests.support import wait_for

A, B = "0000:00:02.0", "0000:03:00.0"


def busy(monitor, engine_class="render"):
    """Busy time so far, by card and pid. The amounts in these tests are far too small to be clamped."""
    monitor.flush(10)
    return {
        (gpu.device.pci_bdf, pid): total.value
        for gpu in monitor.snapshot()
        for pid, totals in gpu.process_totals.items()
        for series, total in totals.items()
        if dict(series.labels).get("engine_class") == engine_class and total.value
    }


def test_a_shared_client_counts_once_and_its_heir_gains_no_spike(host, start_monitor):
    host.add_card(A, "i915")
    host.add_card(B, "i915")
    host.add_process(900, start_ticks=1000)
    host.add_process(20, start_ticks=2000)  # the child, after pids wrapped

    def work(on_a, on_b, openers=((900, 3), (900, 4), (20, 3))):
        for pid, fd in openers:
            host.set_fd(pid, fd, fdinfo(A, 7, engine_render=f"{on_a} ns", resident_system0="1 MiB"))
        host.set_fd(20, 5, fdinfo(B, 7, engine_render=f"{on_b} ns"))

    work(5_000_000_000, 100)
    monitor = start_monitor(900, 20)
    work(5_000_000_300, 150)
    assert busy(monitor) == {(A, 900): 300, (B, 20): 50}
    [client] = monitor.snapshot()[0].clients
    assert (client.pid, client.shared_with) == (900, [20])
    memory = [
        t.value
        for totals in monitor.snapshot()[0].process_totals.values()
        for s, t in totals.items()
        if s.kind == "gauge"
    ]
    assert memory == [1 << 20]

    shutil.rmtree(host.proc / "900")
    monitor.unwatch(900)
    monitor.flush(10)
    work(5_000_000_340, 150, [(20, 3)])
    assert busy(monitor) == {(A, 20): 40, (B, 20): 50}


def test_the_compositor_is_charged_not_the_manager_that_opened_the_card_for_it(host, start_monitor):
    host.add_card(A, "i915")
    for pid, comm in ((10, b"systemd"), (11, b"systemd-logind"), (12, b"sway")):
        host.add_process(pid, comm, start_ticks=pid)
        host.set_fd(pid, 9, fdinfo(A, 1, engine_render="0 ns"))
    [client] = start_monitor(10, 11, 12).snapshot()[0].clients
    assert (client.pid, client.shared_with) == (12, [10, 11])


def test_a_process_keeps_the_time_of_clients_that_it_closed(host, start_monitor):
    host.add_card(A, "i915")
    host.set_fd(5, 3, fdinfo(A, 1, engine_render="0 ns", resident_system0=4096))
    host.set_fd(5, 4, fdinfo(A, 2, engine_render="0 ns", resident_system0=4096))
    monitor = start_monitor(5)
    host.set_fd(5, 3, fdinfo(A, 1, engine_render="70 ns"))
    host.set_fd(5, 4, fdinfo(A, 2, engine_render="30 ns"))
    assert busy(monitor) == {(A, 5): 100}
    host.set_fd(5, 3, "pos:\t0")  # the number is used again for a plain file
    host.set_fd(5, 4, fdinfo(A, 3, engine_render="999 ns"))  # and this one for a client with a past
    assert busy(monitor) == {(A, 5): 100}
    assert [client.client_id for client in monitor.snapshot()[0].clients] == [3]
    assert {series.kind for series in monitor.snapshot()[0].process_totals[5]} == {"counter"}


def test_a_descriptor_that_moves_to_another_gpu_is_followed(host, start_monitor):
    host.add_card(A, "i915")
    host.add_card(B, "i915")
    host.set_fd(5, 3, fdinfo(A, 1, engine_render="0 ns"))
    monitor = start_monitor(5)
    host.set_fd(5, 3, fdinfo(B, 1, engine_render="500 ns"))
    wait_for(lambda: [len(gpu.clients) for gpu in monitor.snapshot()] == [0, 1], "the client to move")
    assert busy(monitor) == {}


def test_a_pid_that_is_used_again_starts_from_nothing(host, start_monitor):
    host.add_card(A, "i915")
    host.set_fd(5, 3, fdinfo(A, 1, engine_render="0 ns"))
    monitor = start_monitor(5)
    host.set_fd(5, 3, fdinfo(A, 1, engine_render="80 ns"))
    assert busy(monitor) == {(A, 5): 80}
    monitor.unwatch(5)
    host.set_fd(5, 3, fdinfo(A, 2, engine_render="0 ns"))
    monitor.watch(5)
    assert busy(monitor) == {}
    assert not any(reading.value for reading in monitor.take().by_pid.get(5, ()))


def test_xe_cycles_become_a_share_of_the_elapsed_time(host, start_monitor):
    host.add_card(B, "xe")
    host.set_fd(5, 3, fdinfo(B, 1, "xe", cycles_vcs=100, total_cycles_vcs=9000, engine_capacity_vcs=2))
    monitor = start_monitor(5)
    host.set_fd(5, 3, fdinfo(B, 1, "xe", cycles_vcs=600, total_cycles_vcs=10_000, engine_capacity_vcs=2))
    monitor.flush(10)
    [reading] = [reading for reading in monitor.take().by_pid[5] if reading.series.name == "gpu_process_busy"]
    assert dict(reading.series.labels) == {"pci_bdf": B, "engine_class": "video", "capacity": "2"}
    assert reading.value == reading.span_ns // 2


def test_an_amdgpu_engine_that_appears_counts_from_zero(host, start_monitor):
    host.add_card(B, "amdgpu")
    host.set_fd(5, 3, fdinfo(B, 1, "amdgpu"))
    monitor = start_monitor(5)
    assert status(monitor, f"gpu:{B}:processes").state == "working"
    host.set_fd(5, 3, fdinfo(B, 1, "amdgpu", engine_gfx="600 ns"))
    assert busy(monitor, "gfx") == {(B, 5): 600}


def test_any_driver_that_follows_the_format_works_without_pci(host, start_monitor):
    host.add_card("fde60000.gpu", "panfrost")
    host.set_fd(5, 3, fdinfo(None, 1, "panfrost", engine_fragment="10 ns", cycles_fragment=3))
    monitor = start_monitor(5)
    host.set_fd(5, 3, fdinfo(None, 1, "panfrost", engine_fragment="35 ns", cycles_fragment=9))
    assert busy(monitor, "fragment") == {("fde60000.gpu", 5): 25}


def test_a_driver_that_prints_no_engine_time_is_not_taken_for_idle(host, start_monitor):
    host.add_card(A, "i915")
    host.set_fd(5, 3, fdinfo(A, 1))
    monitor = start_monitor(5)
    assert status(monitor, f"gpu:{A}:processes").state == "absent"
    assert monitor.snapshot()[0].process_totals == {}


def test_clients_are_found_after_the_main_thread_has_exited(host, start_monitor):
    host.add_card(A, "i915")
    host.add_process(5, state=b"Z", threads=2)
    write(host.proc / "5/task/6/fdinfo/3", fdinfo(A, 1, engine_render="0 ns"))
    assert [client.pid for client in start_monitor(5).snapshot()[0].clients] == [5]


def test_only_watched_processes_and_their_gpu_descriptors_are_read(host, start_monitor):
    host.add_card(A, "i915")
    for pid, fd in ((5, 3), (5, 4), (6, 3)):
        host.set_fd(pid, fd, fdinfo(A, pid * 10 + fd, engine_render="0 ns"))
    (host.proc / "5/fd").mkdir()
    (host.proc / "5/fd/3").symlink_to("/dev/dri/renderD191")
    (host.proc / "5/fd/4").symlink_to("socket:[77]")
    assert [client.client_id for client in start_monitor(5).snapshot()[0].clients] == [53]


def test_the_descriptors_of_one_process_are_bounded(host, start_monitor, monkeypatch):
    monkeypatch.setattr(scanner, "MAX_CLIENTS", 4)
    host.add_card(A, "i915")
    for fd in range(10):
        host.set_fd(5, fd, fdinfo(A, fd, engine_render="0 ns"))
    assert len(start_monitor(5).snapshot()[0].clients) == 4


def test_an_fdinfo_that_blocks_does_not_stop_the_search_for_others(host, start_monitor):
    host.add_card(A, "i915")
    host.add_card(B, "xe")
    host.add_process(5)
    hang = Hang(host.proc / "5/fdinfo/3")
    host.set_fd(6, 3, fdinfo(A, 1, engine_render="0 ns"))
    monitor = start_monitor(5, 6)
    assert [client.pid for client in monitor.snapshot()[0].clients] == [6]
    hang.end(fdinfo(B, 1, "xe", cycles_rcs=0, total_cycles_rcs=0))
    wait_for(lambda: monitor.snapshot()[1].clients, "the blocked client")
