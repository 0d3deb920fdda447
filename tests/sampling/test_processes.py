"""Real processes that fork workers, and cgroup trees laid out as the kernel's are."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
from support import wait_until

from underrun.sampling import processes
from underrun.sampling.processes import ProcessSampler

WORK_S = 0.2
TRAINER = f"""
import multiprocessing, os, sys, threading, time
context = multiprocessing.get_context("fork")
worked, workers = context.Semaphore(0), []

def work():
    while time.process_time() < {WORK_S}:
        pass
    worked.release()
    time.sleep(300)

def fork():
    workers.append(context.Process(target=work, daemon=True))
    workers[-1].start()

def fork_in_thread():
    threading.Thread(target=lambda: (fork(), time.sleep(300)), daemon=True).start()

open("/proc/self/comm", "w").write("a) T (b")
for command in map(str.strip, sys.stdin):
    if command == "reap":
        worker = workers.pop()
        worker.kill()
        worker.join()
    elif command != "ready":
        globals()[command]()
        worked.acquire()
    print(flush=True)
"""


@pytest.fixture
def trainer():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", TRAINER], **pipes) as process:
        tell(process, "ready")
        yield process
        process.send_signal(signal.SIGCONT)


def tell(process, *commands):
    for command in commands:
        print(command, file=process.stdin, flush=True)
        assert process.stdout.readline()


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def test_workers_are_counted_with_their_process(trainer):
    sampler = ProcessSampler(trainer.pid)
    alone = sampler.sample()
    tell(trainer, "fork", "fork")
    usage = sampler.sample()
    assert (alone.workers, alone.worker_cpu_seconds, usage.workers) == (0, 0, 2)
    assert usage.worker_cpu_seconds == pytest.approx(2 * WORK_S, abs=0.1)
    assert usage.cpu_seconds >= alone.cpu_seconds + usage.worker_cpu_seconds - 1e-9
    family = [psutil.Process(trainer.pid), *psutil.Process(trainer.pid).children()]
    assert alone.resident_bytes < usage.resident_bytes < sum(p.memory_info().rss for p in family)
    assert 0 < usage.cpu_limit <= len(os.sched_getaffinity(0))
    assert 0 < usage.memory_headroom_bytes < psutil.virtual_memory().total
    assert usage.read_bytes is not None


def test_the_workers_cores_are_those_that_any_of_them_may_use(trainer):
    tell(trainer, "fork")
    (worker,) = psutil.Process(trainer.pid).children()
    assert ProcessSampler(trainer.pid).sample().worker_cores == len(os.sched_getaffinity(0))
    worker.cpu_affinity(worker.cpu_affinity()[:1])
    assert ProcessSampler(trainer.pid).sample().worker_cores == 1


def test_a_worker_counts_once_whether_it_lives_exits_or_was_never_seen(trainer):
    sampler = ProcessSampler(trainer.pid)
    seen = []
    for commands in (["fork"], ["reap"], ["fork", "reap"]):
        tell(trainer, *commands)
        seen.append(sampler.sample())
    assert [usage.workers for usage in seen] == [1, 0, 0]
    seconds = [usage.worker_cpu_seconds for usage in seen]
    assert seconds == sorted(seconds)
    assert seconds == pytest.approx([WORK_S, WORK_S, 2 * WORK_S], abs=0.1)


def test_a_worker_forked_by_another_thread_is_found(trainer):
    sampler = ProcessSampler(trainer.pid)
    sampler.sample()
    tell(trainer, "fork_in_thread")
    wait_until(lambda: sampler.sample().workers == 1)
    assert sampler.sample().workers == 1


def test_a_rank_that_another_rank_started_is_not_its_worker(trainer):
    tell(trainer, "fork")
    (rank,) = psutil.Process(trainer.pid).children()
    usage = ProcessSampler(trainer.pid).sample(registered={trainer.pid, rank.pid})
    assert (usage.workers, usage.worker_cpu_seconds) == (0, 0)


def test_a_stopped_process_is_reported_and_an_ended_one_is_gone(trainer):
    sampler = ProcessSampler(trainer.pid)
    assert sampler.sample().stopped is False
    trainer.send_signal(signal.SIGSTOP)
    wait_until(lambda: sampler.sample().stopped)
    trainer.kill()
    wait_until(lambda: sampler.sample() is None, "a zombie to count as gone")
    trainer.wait()
    assert sampler.sample() is None


def test_only_the_familys_files_are_read_and_none_that_takes_its_memory_lock(trainer, monkeypatch):
    tell(trainer, "fork")
    paths, read = [], processes.read
    monkeypatch.setattr(processes, "read", lambda path: paths.append(path) or read(path))
    ProcessSampler(trainer.pid).sample()
    names = {os.path.basename(path) for path in paths}
    assert names == {"cgroup", "mountinfo", "children", "stat", "statm", "schedstat"}
    assert len({path.split("/")[2] for path in paths} - {"self"}) == 2


def fake_process(start_ticks):
    stat = ["7", "(python)", "S", *["0"] * 49]
    stat[21] = str(start_ticks)
    return {"7/stat": " ".join(stat), "7/statm": "9 5 2 0 0 0 0"}


def test_a_reused_pid_is_not_the_same_process(tmp_path):
    sampler = ProcessSampler(7, proc=tree(tmp_path, fake_process(100)))
    assert sampler.sample()
    tree(tmp_path, fake_process(200))
    assert sampler.sample() is None


def test_what_workers_copied_is_private_memory(tmp_path):
    sampler = ProcessSampler(7, proc=tree(tmp_path, fake_process(100)))
    assert sampler.sample(copied_bytes=500).private_bytes == sampler.sample().private_bytes + 500


def test_what_cannot_be_read_is_absent(tmp_path):
    usage = ProcessSampler(7, proc=tree(tmp_path, fake_process(100))).sample()
    assert usage.resident_bytes == 5 * os.sysconf("SC_PAGE_SIZE")
    assert {usage.read_bytes, usage.workers, usage.throttled_seconds} == {None}
