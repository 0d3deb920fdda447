"""What a real agent and daemon record is what the verdict needs."""

import pytest
from harness import JOB_PYTHON, Daemon

pytestmark = pytest.mark.slow

FIXES = {"checkpoint": "save_less_often", "host": "move_host_work", "input": "faster_storage"}
JOB = """
import io, time, torch

class Slow:
    def __reduce__(self):
        time.sleep(1)
        return int, ()

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 100_000
    def __getitem__(self, index):
        if {workers}:
            time.sleep(0.1)
        return torch.ones(4)

def report():
    time.sleep(1)

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step, batch in enumerate(torch.utils.data.DataLoader(Rows(), num_workers={workers}), 1):
    model(batch).sum().backward()
    optimizer.step()
    if step % 150 == 0:
        {stall}
"""


@pytest.mark.parametrize(
    ("stall", "workers", "cause", "line", "measured"),
    [
        ("torch.save(Slow(), io.BytesIO())", 0, "checkpoint", "torch.save", {"every_steps": 150}),
        ("report()", 0, "host", "time.sleep(1)", {"every_steps": 150}),
        ("pass", 1, "input", "time.sleep(0.1)", {"workers": 1}),
    ],
)
def test_a_capture_names_the_cause_and_the_line(tmp_path, stall, workers, cause, line, measured):
    source = JOB.format(stall=stall, workers=workers)
    script = tmp_path / "job.py"
    script.write_text(source)
    with Daemon() as daemon:
        job = daemon.run(JOB_PYTHON, script)
        daemon.wait_for_steps(job, 50 if workers else 460)
        verdict = daemon.capture(job.pid)["verdict"]
    number = int(verdict["location"].removeprefix(f"{script}:").split()[0])
    assert verdict["cause"] == cause
    assert line in source.splitlines()[number - 1]
    assert measured.items() <= verdict["measurements"].items()
    assert verdict["fixes"][0]["id"] == FIXES[cause]
    assert verdict["max_speedup"] > 1
