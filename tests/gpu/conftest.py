import shutil

import pytest


@pytest.fixture(autouse=True, scope="session")
def gpu():
    if not shutil.which("nvidia-smi"):
        pytest.skip("there is no NVIDIA GPU")
    import torch

    if not torch.cuda.is_available():
        pytest.skip("this torch sees no GPU")
