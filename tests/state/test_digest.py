import pytest
import torch
from torch.utils._pytree import tree_map_only

from netwright._state._internal import digest


class Wrapper(torch.Tensor):
    def __new__(cls, inner):
        layout = inner.shape, inner.stride(), inner.storage_offset()
        wrapper = torch.Tensor._make_wrapper_subclass(cls, *layout)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        args = tree_map_only(cls, lambda wrapper: wrapper.inner, args)
        return tree_map_only(torch.Tensor, cls, function(*args, **kwargs or {}))


@pytest.mark.parametrize("start", [0, 2])
def test_a_wrapper_is_digested_by_what_it_holds(start):
    one, same, other = (digest(Wrapper(torch.full((5,), x)[start:])) for x in (1.0, 1.0, 2.0))
    assert one == same != other


def test_memory_that_was_freed_is_not_read():
    view = torch.ones(9)[2::2]
    view.untyped_storage().resize_(0)
    assert digest(view) == digest(torch.empty(0))
