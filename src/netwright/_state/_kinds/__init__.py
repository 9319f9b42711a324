"""What changes in a run and is in no state dict. A new kind is a file here, and a line below."""

from netwright._state._kinds._attributes import Attributes
from netwright._state._kinds._ddp import Ddp
from netwright._state._kinds._flags import Flags
from netwright._state._kinds._fsdp import Fsdp
from netwright._state._kinds._gradients import Gradients
from netwright._state._kinds._kind import Kind

# They are restored in this order, after the entries.
KINDS: list[type[Kind]] = [
    Attributes,
    Flags,
    Gradients,
    Ddp,
    Fsdp,
]
