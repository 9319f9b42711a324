"""Both nets as one NetDef, where the init net's operators carry Caffe2's mark."""

from netwright.caffe2._lift import free_reads
from netwright.caffe2._origins import Header
from netwright.caffe2._schema import NetDef, Proto, copied

_MARK = "/param_init_net"
# A net-level argument with what one NetDef has no room for: the init net's own fields, the
# predict net's list of inputs, and the placeholders, which would overwrite what is fed.
_HALVES = "netwright_halves"


def is_complete(net: Proto) -> bool:
    has_rest = any(argument.name == _HALVES for argument in net.arg)
    return has_rest or any(op.debug_info.endswith(_MARK) for op in net.op)


def merge(init: Proto, predict: Proto, header: Header, inputs: list[str]) -> Proto:
    whole = copied(predict, without="op")
    rest = copied(init, without="op")
    places = []
    for place, op in enumerate(init.op):
        if op.output and op.output[0] in inputs:
            rest.op.append(op)
            places.append(place)
            continue
        whole.op.append(op)
        whole.op[-1].debug_info += _MARK
        if init.device_option != predict.device_option and not op.HasField("device_option"):
            whole.op[-1].device_option.CopyFrom(init.device_option)
    provided = {blob for op in whole.op for blob in op.output}
    whole.op.extend(predict.op)
    whole.external_input[:] = [blob for blob in predict.external_input if blob not in provided]
    if places or not header.was_complete:
        halves = [rest, NetDef(external_input=predict.external_input)]
        whole.arg.add(name=_HALVES, nets=halves, ints=places)
    return whole


def separate(whole: Proto) -> tuple[Proto, Proto, bool]:
    """Return the two nets, and whether the init net's own fields had to be made up."""
    predict = copied(whole, without="op")
    init = NetDef(name=f"{whole.name}_init")
    if whole.HasField("device_option"):
        init.device_option.CopyFrom(whole.device_option)
    rest = next((item for item in whole.arg if item.name == _HALVES and len(item.nets) == 2), None)
    if rest is not None:
        init = copied(rest.nets[0], without="op")
        predict.external_input[:] = rest.nets[1].external_input
        predict.arg.remove(rest)
    for op in whole.op:
        if not op.debug_info.endswith(_MARK):
            predict.op.append(op)
            continue
        op.debug_info = op.debug_info.removesuffix(_MARK)
        if not op.debug_info:
            op.ClearField("debug_info")
        if predict.device_option != init.device_option == op.device_option:
            op.ClearField("device_option")
        init.op.append(op)
    if rest is not None:
        for place, op in zip(rest.ints, rest.nets[0].op, strict=False):
            init.op.insert(place, op)
    return init, predict, rest is None


def is_init(net: Proto) -> bool:
    """Say whether a net that comes alone is an init net: it needs nothing."""
    return not net.external_input and not free_reads(net.op)
