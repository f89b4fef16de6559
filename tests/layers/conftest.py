import importlib.util

import pytest
import torch

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["*.py"]


@pytest.fixture(params=["cuda" if torch.cuda.is_available() else pytest.param("cpu", marks=pytest.mark.slow)])
def where(request):
    """These kernels belong to no operator, and so to no tier. Without a GPU they are interpreted."""
    return torch.device(request.param)
