import pytest

from underrun.analysis.evidence.stacks import users_line
from underrun.frames import is_library
from underrun.records.recording import Frame


@pytest.mark.parametrize(
    "file",
    [
        "/env/lib/python3.11/site-packages/lightning/trainer.py",
        "/usr/lib/python3/dist-packages/numpy/core.py",
        "/usr/lib64/python3.9/threading.py",
        "/src/pytorch/torch/nn/modules/module.py",
        "/tmp/torchinductor_ann/ab/c.py",
        "/run/underrun/underrun.sock.d/_underrun/agent/patching.py",
        "<frozen importlib._bootstrap>",
        "<eval_with_key>.3",
        "torch/serialization.py",
        "threading.py",
        "json/encoder.py",
        r"C:\env\Lib\site-packages\tqdm\std.py",
    ],
)
def test_a_library_s_file(file):
    assert is_library(file)


@pytest.mark.parametrize(
    "file",
    ["train.py", "/home/ann/torch/train.py", "/home/ann/queue.py", "<string>", "<ipython-input-3>"],
)
def test_the_user_s_file(file):
    assert not is_library(file)


def test_generated_code_is_blamed_only_where_the_job_has_no_file():
    generated, caller = Frame("<string>", 2, "__init__", False), Frame("own.py", 18, "step", False)
    assert users_line((generated, caller)).file == "own.py"
    assert users_line((generated,)).file == "<string>"
