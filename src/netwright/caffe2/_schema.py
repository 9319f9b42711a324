"""Caffe2's protobuf messages. Fields that are not listed here survive as unknown fields."""

from typing import Any, TypeAlias

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from xxhash import xxh3_128_digest

Proto: TypeAlias = Any  # classes made at run time have no static type

DATA_TYPES = {
    **dict(enumerate(["UNDEFINED", "FLOAT", "INT32", "BYTE", "STRING", "BOOL", "UINT8", "INT8"])),
    8: "UINT16",
    9: "INT16",
    10: "INT64",
    12: "FLOAT16",
    13: "DOUBLE",
    14: "ZERO_COLLISION_HASH",
    15: "REBATCHING_BUFFER",
}
# Each field is `number name type`. A `*` makes it repeated, and `**` packed too.
_MESSAGES = {
    "NetDef": "1 name string, 2 op OperatorDef*, 3 type string, 4 num_workers int32, "
    "5 device_option DeviceOption, 6 arg Argument*, 7 external_input string*, "
    "8 external_output string*, 9 partition_info PartitionInfo*",
    "OperatorDef": "1 input string*, 2 output string*, 3 name string, 4 type string, "
    "5 arg Argument*, 6 device_option DeviceOption, 7 engine string, 8 control_input string*, "
    "9 is_gradient_op bool, 10 debug_info string, 11 domain string, 12 op_version int64",
    "Argument": "1 name string, 2 f float, 3 i int64, 4 s bytes, 5 floats float*, 6 ints int64*, "
    "7 strings bytes*, 8 n NetDef, 9 nets NetDef*, 10 t TensorProto, 11 tensors TensorProto*, "
    "12 qtensors QTensorProto*",
    "DeviceOption": "1 device_type int32, 2 device_id int32, 3 random_seed uint32, "
    "4 node_name string, 5 numa_node_id int32, 6 extra_info string*",
    "TensorProto": "1 dims int64*, 2 data_type DataType, 3 float_data float**, "
    "4 int32_data int32**, 5 byte_data bytes, 6 string_data bytes*, 7 name string, "
    "8 device_detail DeviceOption, 9 double_data double**, 10 int64_data int64**, "
    "11 segment Segment, 13 raw_data bytes, 15 data_format uint32",
    "Segment": "1 begin int64, 2 end int64",
    "QTensorProto": "1 dims int64*, 2 precision int32, 3 scale double, 4 bias double, "
    "5 is_signed bool, 6 data int32**, 7 name string, 8 data_type DataType, 9 scales double*, "
    "10 biases double*, 11 axis int32, 12 is_multiparam bool",
    "PartitionInfo": "1 name string, 2 device_id int32*, 3 extra_info string, "
    "4 backend_options BackendOptions*",
    "BackendOptions": "1 backend_name string, 2 option Entry*",
    "Entry": "1 key string, 2 val string",
}


def _pool() -> descriptor_pool.DescriptorPool:
    file = descriptor_pb2.FileDescriptorProto(name="netdef.proto", syntax="proto2")
    enum = file.enum_type.add(name="DataType")
    for number, name in DATA_TYPES.items():
        enum.value.add(name=name, number=number)
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for tag, field_name, kind in map(str.split, fields.split(",")):
            field = message.field.add(name=field_name, number=int(tag))
            field.label = field.LABEL_REPEATED if "*" in kind else field.LABEL_OPTIONAL
            if "**" in kind:
                field.options.packed = True
            if (kind := kind.rstrip("*")).islower():
                field.type = getattr(field, f"TYPE_{kind.upper()}")
            else:
                field.type = field.TYPE_ENUM if kind == enum.name else field.TYPE_MESSAGE
                field.type_name = f".{kind}"
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return pool


_POOL = _pool()
NetDef: Any = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("NetDef"))
OperatorDef: Any = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("OperatorDef"))
Argument: Any = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("Argument"))


def copied(message: Proto, *, without: str | None = None) -> Proto:
    """Return a copy that does not keep the memory of the original's file alive."""
    copy = type(message)()
    copy.CopyFrom(message)
    if without is not None:
        copy.ClearField(without)
        return copied(copy)
    return copy


def digest(net: Proto) -> bytes:
    return xxh3_128_digest(net.SerializeToString(deterministic=True))
