"""Put a module in the state in which it is exported, and put everything back afterwards.

That is eval mode, float32 in place of bfloat16, and none of PyTorch's shortcuts that change
results: TF32, autocast and the nested tensors of `nn.TransformerEncoder`.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from operator import attrgetter

import torch
from torch import Tensor, nn
from torch.backends import mha

Substitute = Callable[[object, str, object], None]
_PRECISIONS = attrgetter(
    "cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn"
)


@contextmanager
def substituting() -> Iterator[Substitute]:
    """Yield a `setattr` whose effects end with the block."""
    with ExitStack() as undo:

        def substitute(owner: object, name: str, value: object) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        yield substitute


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Run in eval mode on stand-ins for bfloat16 tensors and for what a forward pass writes to."""
    devices = {parameter.device for parameter in module.parameters() if parameter.is_cuda}
    with (
        torch.no_grad(),
        torch.random.fork_rng(list(devices), device_type="cuda"),
        torch.autocast("cuda" if devices else "cpu", enabled=False),
        substituting() as substitute,
        ExitStack() as undo,
    ):
        undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        widened: dict[Tensor, Tensor] = {}  # so that tied weights stay tied
        for layer in module.modules():
            if hasattr(layer, "training"):  # frozen TorchScript has no mode
                substitute(layer, "training", layer.training)
            for name, buffer in list(layer.named_buffers(recurse=False)):
                substitute(layer, name, widen(buffer).clone())
            for name, weight in list(layer.named_parameters("", False, remove_duplicate=False)):
                if weight.dtype == torch.bfloat16:
                    if weight not in widened:
                        widened[weight] = nn.Parameter(weight.float())
                    substitute(layer, name, widened[weight])
            for name, value in list(vars(layer).items()):
                if isinstance(value, Tensor) and value.dtype == torch.bfloat16:
                    substitute(layer, name, value.float())
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
                table = layer.weight.renorm(layer.norm_type, 0, layer.max_norm)
                substitute(layer, "weight", nn.Parameter(table))
                substitute(layer, "max_norm", None)
        with suppress(NotImplementedError):  # a module from torch.export has its mode baked in
            module.eval()
        yield


def widen(tensor: Tensor) -> Tensor:
    """ONNX Runtime's CPU kernels take no bfloat16, and float32 holds its values exactly."""
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


@contextmanager
def full_precision() -> Iterator[None]:
    """Compute float32 as float32. TF32, cuDNN's default, is as far off as a wrong graph.

    For eager calls only: `torch.export` reads the older flags, which refuse to be mixed with these.
    """
    with substituting() as substitute:
        for flags in _PRECISIONS(torch.backends):
            if flags.fp32_precision in ("tf32", "bf16"):
                substitute(flags, "fp32_precision", "ieee")
        yield
