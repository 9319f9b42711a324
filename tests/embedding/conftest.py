import pytest
import torch


@pytest.fixture(autouse=True)
def _keep_threads():
    before = torch.get_num_threads()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(before)
