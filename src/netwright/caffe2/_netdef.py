"""One NetDef to and from its file, binary or text."""

from pathlib import Path

from google.protobuf import message, text_format
from xxhash import xxh3_128_digest

from netwright._io.files import read_head
from netwright._io.kinds import kind_of_head
from netwright.caffe2._schema import NetDef, Proto, copied, digest
from netwright.errors import ConversionError

TEXT_SUFFIXES = (".pbtxt", ".prototxt")
# The text that each net was read from, by the net's digest. A net that is still the same is written
# as that text, with its comments, its layout and its spelling of floats.
Texts = dict[bytes, bytes]

_LARGEST = 2**31 - 1  # protobuf's limit


def read(path: Path, texts: Texts) -> Proto:
    """Return a file's net. A text file is added to `texts`."""
    if kind_of_head(read_head(path)) == "onnx":
        raise ConversionError(
            f"{path} is not a Caffe2 net; it starts as an ONNX model does. Open it with Net.load."
        )
    if path.stat().st_size > _LARGEST:
        raise ConversionError(f"{path} is over 2 GiB, which no Caffe2 net is. Check the path.")
    net = NetDef()
    try:
        if path.suffix.lower() in TEXT_SUFFIXES:
            data = path.read_bytes()
            text_format.Parse(
                data.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n"), net
            )
            texts[digest(net)] = data
        else:
            net.ParseFromString(path.read_bytes())
    except UnicodeDecodeError:
        raise ConversionError(
            f"{path} is not UTF-8 text. Save it as UTF-8, or name it .pb if it is binary."
        ) from None
    except (text_format.ParseError, RecursionError) as error:
        raise ConversionError(
            f"{path} is not a Caffe2 net in text form: {str(error)[:200]} Correct that line. "
            "Files of the original Caffe, with `layer` blocks, are another format."
        ) from None
    except message.DecodeError:
        raise ConversionError(
            f"{path} is cut short, damaged, or not a Caffe2 net. Copy it again, or name it .pbtxt "
            "if it is text."
        ) from None
    _check(path, net)
    return net


def _check(path: Path, net: Proto) -> None:
    texts = [net.name, *net.external_input, *net.external_output]
    for op in net.op:
        texts += (op.type or None, op.name, op.debug_info, *op.input, *op.output)
        texts += (argument.name for argument in op.arg)
    # protobuf hands out bytes for a string that is not UTF-8.
    if not all(isinstance(text, str) for text in texts):
        raise ConversionError(
            f"{path} is damaged, or a protobuf file of another kind: it has an operator without "
            "a type, or a name that is not text. Check the path."
        )


def encode(path: Path, net: Proto, texts: Texts) -> bytes:
    if not net.op and not net.ByteSize():
        net.name = ""  # two bytes: an empty file looks like a failed copy
    try:
        data: bytes = net.SerializeToString(deterministic=True)
    except message.EncodeError:
        raise ConversionError(
            f"{path} cannot be written: a Caffe2 file holds less than 2 GiB. Cut the net in parts."
        ) from None
    if path.suffix.lower() not in TEXT_SUFFIXES:
        return data
    if (text := texts.get(xxh3_128_digest(data))) is not None:
        return text
    known = copied(net)
    known.DiscardUnknownFields()
    if known.ByteSize() < len(data):
        raise ConversionError(
            f"{path} cannot be written: the net has fields of a later Caffe2, whose names text "
            "would need. Write a .pb file."
        )
    return text_format.MessageToString(net).encode()
