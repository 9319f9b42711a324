"""Seeded changes to any protobuf message, and to its bytes."""

import random

NUMBERS = [0, 1, 2, 3, -1, -2, 7, 255, 2**31 - 1, 2**40, -(2**40), 2**63 - 1]
FLOATS = [0.0, -1.0, 1e-45, 3e38, float("inf"), float("nan")]


def _messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in value if field.is_repeated else [value]:
                yield from _messages(child)


def _scalar(field, rng, texts):
    if field.enum_type is not None:
        return rng.choice(field.enum_type.values).number
    if field.type == field.TYPE_STRING:
        return rng.choice(["", "\x1b[31m", *texts])
    if field.type == field.TYPE_BYTES:
        return rng.randbytes(rng.choice([0, 1, 4, 9]))
    if field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE):
        return rng.choice(FLOATS)
    return rng.random() < 0.5 if field.type == field.TYPE_BOOL else rng.choice(NUMBERS)


def _change(message, rng, texts):
    present = [field for field, _ in message.ListFields()]
    field = rng.choice(present if present and rng.random() < 0.8 else message.DESCRIPTOR.fields)
    value, action = getattr(message, field.name), rng.random()
    if action < 0.15:
        message.ClearField(field.name)
    elif not field.is_repeated and field.message_type is not None:
        value.SetInParent()
    elif not field.is_repeated:
        setattr(message, field.name, _scalar(field, rng, texts))
    elif value and action < 0.4:
        del value[rng.randrange(len(value))]
    elif value and action < 0.55:
        value.append(rng.choice(value))
    elif field.message_type is not None:
        value.reverse() if action < 0.8 else value.add()
    elif value:
        value[rng.randrange(len(value))] = _scalar(field, rng, texts)
    else:
        value.append(_scalar(field, rng, texts))


def mutated(message, seed):
    """Return the bytes of a copy with one or two fields changed, or with a few bytes changed."""
    rng, data = random.Random(seed), bytearray(message.SerializeToString())
    if rng.random() < 0.15:
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.randrange(256)
        return bytes(data[: rng.choice([None, None, rng.randrange(1, len(data))])])
    copy = type(message).FromString(bytes(data))
    texts = [v for part in _messages(copy) for _, v in part.ListFields() if isinstance(v, str)]
    while copy.SerializeToString() == data or rng.random() < 0.3:
        try:
            _change(rng.choice(list(_messages(copy))), rng, texts)
        except ValueError:  # out of the field's range
            continue
    return copy.SerializeToString()
