import pytest

from underrun.frames import is_library


@pytest.mark.parametrize(
    "file",
    [
        "/env/lib/python3.11/site-packages/lightning/trainer.py",
        "/usr/lib/python3/dist-packages/numpy/core.py",
        "/usr/lib64/python3.9/threading.py",
        "/src/pytorch/torch/nn/modules/module.py",
        "/tmp/torchinductor_ann/ab/c.py",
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
