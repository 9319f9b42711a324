"""Write files by docs/format.md alone, so that their checksums are right whatever they hold."""

import json

import xxhash


def craft(table, data=b"\0" * 16, version="1"):
    metadata = {
        "format": "pt",
        "netwright.version": version,
        "netwright.header": "0" * 16,
        "netwright.checksums": xxhash.xxh3_64_hexdigest(data),
        "netwright.table": table if isinstance(table, str) else json.dumps(table),
    }
    entry = {"dtype": "U8", "shape": [len(data)], "data_offsets": [0, len(data)]}
    return sealed({"__metadata__": metadata, "x": entry}, data)


def sealed(header, data):
    header["__metadata__"]["netwright.header"] = "0" * 16
    text = json.dumps(header, separators=(",", ":")).encode()
    text = len(text).to_bytes(8, "little") + text
    return text.replace(b"0" * 16, xxhash.xxh3_64_hexdigest(text).encode(), 1) + data


def unsealed(content):
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


def with_metadata(path, **values):
    """Change some `netwright.*` keys of a file, and keep its checksums right."""
    header, data = unsealed(path.read_bytes())
    header["__metadata__"] |= {f"netwright.{key}": value for key, value in values.items()}
    path.write_bytes(sealed(header, data))
