"""The built-in readers: every format, as users save it, and what they say of a bad file."""

import io
import itertools
import json
import math
import subprocess
import tarfile

import fsspec
import pytest

import netwright as nw
from netwright.data import Packed, Shards
from netwright.data._streams import _files
from netwright.errors import ArgumentError, FileError, MissingFileError, StateError
from tests.data.corpora import SUFFIXES, document, text_of, tokenize, tokens_of, write

TEXTS = [document(number, 2, 50) + ' é,"\u2028;' for number in range(3000)]


def texts(samples):
    return [*map(text_of, samples)]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_each_format_gives_its_samples_by_list_glob_and_url(tmp_path, suffix):
    wanted = TEXTS[:200]
    memory = fsspec.filesystem("memory")
    paths = [write(tmp_path / f"{n}.{suffix}", wanted[n * 100 :][:100]) for n in range(3)]
    for path in paths:
        memory.pipe(f"/{tmp_path.name}/part/{path.name}", path.read_bytes())
    for shards in paths, tmp_path / f"*.{suffix}", f"memory://{tmp_path.name}/**/*.{suffix}":
        dataset = Shards(shards)
        assert texts(dataset) == wanted
        assert sorted(texts(nw.DataLoader(dataset, None))) == sorted(wanted)
        assert len(set(tokens_of(Packed(dataset, tokenize, length=400)))) == 400


@pytest.mark.parametrize("suffix", ["jsonl", "txt", "csv"])
@pytest.mark.parametrize(
    "save",
    [
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b"\r"),
        lambda data: data.rstrip(),
        lambda data: b"\n" + data.replace(b"\n", b"\n \n\n"),
    ],
    ids=["bom", "crlf", "cr", "no last newline", "blank lines"],
)
def test_files_as_users_save_them(tmp_path, suffix, save):
    path = write(tmp_path / f"a.{suffix}", TEXTS)
    path.write_bytes(save(path.read_bytes().replace(b"\r", b"")))
    assert texts(Shards(path)) == TEXTS
    rows = nw.DataLoader(Packed(Shards(path), tokenize, length=100), 60)
    assert sorted(tokens_of(rows)) == [token for text in TEXTS for token in tokenize(text)]


@pytest.mark.parametrize("delimiter", ",;\t")
def test_csv_takes_its_delimiter_from_the_header(tmp_path, delimiter):
    (tmp_path / "a.csv").write_text('"a,;"|b\n1|"two\r\nlines"\n|\n'.replace("|", delimiter))
    assert list(Shards(tmp_path / "a.csv")) == [{"a,;": "1", "b": "two\nlines"}]


@pytest.mark.parametrize(
    ("name", "text", "sample"),
    [
        ("a.csv", 'a, b\n1, "x, y"\n', {"a": "1", "b": "x, y"}),
        ("a.csv", "a,b\n1, x\n", {"a": "1", "b": " x"}),
        ("a.csv", "sep=;\r\na,b;c\r\n1,5;x\r\n", {"a,b": "1,5", "c": "x"}),
        ("a.csv", ",\na,b\n1,x\n", {"a": "1", "b": "x"}),
        ("a.tsv", "text\nx, y\n", {"text": "x, y"}),
        ("a.txt", "x\0\n", "x\0"),
    ],
)
def test_text_as_users_type_it(tmp_path, name, text, sample):
    (tmp_path / name).write_bytes(text.encode())
    assert list(Shards(tmp_path / name)) == [sample]


def test_json_as_python_writes_it(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps([math.inf, "\ud800", 2**70]))
    assert list(Shards(tmp_path / "a.jsonl")) == [[math.inf, "\ud800", 2**70]]


def test_a_tars_neighbours_are_one_sample(tmp_path):
    names = ["v1.0/a.jpg", "v1.0/._a.jpg", "v1.0/a.seg.png", "b" * 120 + ".cls"]
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for name in names:
            tar.addfile(tarfile.TarInfo(name))
    assert list(Shards(tmp_path / "a.tar")) == [
        {"__key__": "v1.0/a", "jpg": b"", "seg.png": b""},
        {"__key__": "b" * 120, "cls": b""},
    ]


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_tars_give_what_tarfile_wrote_also_when_joined(tmp_path, format):
    stems = ["a", "é" * 40, "folder/" * 20 + "b", "c" * 96, "\udcff" * 90]
    wanted = [{"__key__": stem, "bin": bytes(range(256)) * n} for n, stem in enumerate(stems)]
    with tarfile.open(tmp_path / "a.tar", "w", format=format, pax_headers={"comment": "x"}) as tar:
        tar.add(tmp_path, "folder", recursive=False)
        for sample in wanted:
            member = tarfile.TarInfo(f"{sample['__key__']}.bin")
            member.size, member.mtime = len(sample["bin"]), 1.5
            tar.addfile(member, io.BytesIO(sample["bin"]))
    (tmp_path / "a.tar").write_bytes((tmp_path / "a.tar").read_bytes() * 2)
    assert list(Shards(tmp_path / "a.tar")) == wanted * 2


def test_a_link_in_a_tar_is_refused_and_the_remedy_works(tmp_path):
    (tmp_path / "a.cls").write_text("1")
    (tmp_path / "b.cls").hardlink_to(tmp_path / "a.cls")
    command = ["tar", "cf", "a.tar", "a.cls", "b.cls"]
    subprocess.run(command, cwd=tmp_path, check=True)
    with pytest.raises(FileError, match="b.cls is a link.*--hard-dereference"):
        list(Shards(tmp_path / "a.tar"))
    subprocess.run([*command, "--hard-dereference"], cwd=tmp_path, check=True)
    assert list(Shards(tmp_path / "a.tar")) == [{"__key__": key, "cls": b"1"} for key in "ab"]


def spoiled(line):
    return lambda data: b"\n".join([*data.split(b"\n")[:2499], line, b""])


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("a.jsonl", spoiled(b'{"text": '), "a.jsonl, line 2,500: this is not JSON"),
        ("a.jsonl", spoiled(b'"\xe9"'), "a.jsonl, line 2,500: .*not UTF-8"),
        ("a.txt", spoiled(b"\xe9"), "a.txt, line 2,500: .*not UTF-8"),
        ("a.txt", lambda data: data.decode().encode("utf-16"), "a.txt, line 1: .*not UTF-8"),
        ("a.txt", lambda _: b"a\n" + b"x" * (2**26 + 1), "a.txt, line 2: .*larger than 64 MiB"),
        ("a.csv", spoiled(b"1,2"), "a.csv, line 2,500: .*2 fields, and the header has 1"),
        ("a.csv", spoiled(b'"open'), "a.csv, line 2,500: .*not a CSV row"),
        ("a.csv", lambda _: b"x,x\n1,2", "a.csv, line 1: two columns"),
        ("a.csv", lambda _: b"Title,,\nx,y,z", "a.csv, line 2: .*without a name"),
        ("a.json", lambda _: b"[{}, {}]", "a.json, line 1: .*each line"),
        ("a.jsonl.gz", lambda data: data[:-99], "a.jsonl.gz cannot be read"),
        ("a.jsonl.zst", lambda data: data[:-99], "a.jsonl.zst cannot be read"),
        ("a.parquet", lambda data: data[:-99], "a.parquet cannot be read"),
        ("a.tar", lambda data: data[: 5 * 1024], "a.tar cannot be read"),
        ("a.tar", lambda data: data[:1024] + b"x" + data[1025:], "a.tar cannot be read.*1,024"),
    ],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, name, spoil, message):
    path = write(tmp_path / name, TEXTS[: 9 if name in ("a.tar", "a.json") else None])
    path.write_bytes(spoil(path.read_bytes()))
    for dataset in Shards(path), Packed(Shards(path), lambda _: [1], length=999):
        with pytest.raises(FileError, match=message):
            list(nw.DataLoader(dataset, 500, collate_fn=len))


def test_what_cannot_be_listed_or_read_is_refused_at_once(tmp_path):
    with pytest.raises(MissingFileError, match="No file matches"):
        Shards(tmp_path)
    with pytest.raises(ArgumentError, match="no reader for a.xlsx"):
        Shards(["a.xlsx"])


def test_no_secret_of_a_url_is_in_a_state_or_an_error_and_it_may_be_renewed():
    def loader(secret, sizes):
        url = f"memory://bucket/signed.txt?sig={secret}"
        fsspec.filesystem("memory").pipe(url, b"a\nb\n")
        return nw.DataLoader(Shards([url], sizes=sizes))

    state = loader("hunter2", [2]).state_dict()
    loader("renewed", [2]).load_state_dict(state)
    with pytest.raises(ArgumentError, match="signed.txt") as error:
        list(loader("hunter2", [3]))
    assert "hunter2" not in f"{state} {error.value}"


@pytest.fixture
def bytes_read(monkeypatch):
    """Count what is read from local files."""
    counts = []

    class Counted(_files.io.FileIO):
        def readinto(self, buffer):
            counts.append(super().readinto(buffer))
            return counts[-1]

    monkeypatch.setattr(
        _files, "open", lambda path, _: _files.io.BufferedReader(Counted(path)), raising=False
    )
    return counts


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "tar"])
@pytest.mark.parametrize("kind", ["counted", "sized", "packed"])
def test_a_late_resume_seeks_and_counts_nothing(tmp_path, suffix, kind, bytes_read):
    def make():
        dataset = Shards(path, sizes=[1000] if kind == "sized" else None, buffer=16)
        if kind == "packed":
            return nw.DataLoader(Packed(dataset, tokenize, length=4), collate_fn=tokens_of, seed=0)
        return nw.DataLoader(dataset, collate_fn=texts, seed=0)

    path = write(tmp_path / f"a.{suffix}", [document(n, 4, 8000) for n in range(1000)])
    first, second = make(), make()
    batches = iter(first)
    list(itertools.islice(batches, 950))
    bytes_read.clear()
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    resumed = iter(second)
    rest = [next(resumed)]
    assert 0 < sum(bytes_read) < path.stat().st_size / 20
    assert [*rest, *resumed] == list(batches)


@pytest.mark.parametrize("micro_batches", [None, 3])
def test_other_ranks_seek_by_the_marks_of_all_saved_ranks(tmp_path, bytes_read, micro_batches):
    def ranks(count):
        options = {"world_size": count, "micro_batches": micro_batches, "pad": False}
        dataset = Shards(path, sizes=[900], buffer=8)
        return [nw.DataLoader(dataset, None, rank=rank, **options) for rank in range(count)]

    def drawn(loaders, steps):
        items = [item for loader in loaders for item in itertools.islice(loader, steps)]
        return [*itertools.chain(*items)] if micro_batches else items

    path = write(tmp_path / "a.txt", wanted := [document(n, 4, 8000) for n in range(900)])
    seen = drawn(saved := ranks(3), 290)
    states = [loader.state_dict() for loader in saved]
    for loader in (resumed := ranks(2)):
        loader._resume(states[0], ranks=states, amended=False, exact=True)
    bytes_read.clear()
    assert sorted(seen + drawn(resumed, None)) == sorted(wanted)
    assert sum(bytes_read) < path.stat().st_size / 5


@pytest.mark.parametrize("world", [1, 3])
def test_shards_added_under_amend_join_the_epoch(tmp_path, world):
    def advance(state, steps, amend):
        for rank in range(world):
            dataset = Shards(tmp_path / "*.txt", buffer=7)
            loader = nw.DataLoader(dataset, None, rank=rank, world_size=world, pad=False, seed=0)
            if state:
                loader.load_state_dict(json.loads(json.dumps(state)), amend=amend)
            seen.extend(itertools.islice(loader, steps))
        return loader.state_dict()

    seen, state = [], None
    for number, name in enumerate("dbca"):
        write(tmp_path / f"{name}.txt", TEXTS[30 * number :][:30])
        if state:
            with pytest.raises(StateError, match="1 shards.*amend"):
                advance(state, 1, False)
        state = advance(advance(state, 3, True), 2, False)
    state = advance(state, None, False)
    assert sorted(seen) == sorted(TEXTS[:120])
    advance(state, None, False)
    assert sorted(seen[120:]) == sorted(TEXTS[:120])


def test_a_file_that_changed_is_refused(tmp_path):
    loader = nw.DataLoader(Shards(write(tmp_path / "a.txt", ["a", "b"])))
    next(iter(loader))
    with pytest.raises(StateError, match="saved with files"):
        nw.DataLoader(Shards(write(tmp_path / "a.txt", ["aa", "b"]))).load_state_dict(
            loader.state_dict()
        )
