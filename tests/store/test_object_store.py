"""s3:// URLs, against moto's S3 server on loopback."""

import json
import os
import re
import socket
import subprocess
import sys
import time
import uuid
from contextlib import suppress

import fsspec
import numpy as np
import pytest
import s3fs
import torch

import netwright as nw
from netwright.errors import ArgumentError, CheckpointError, FileError, MissingFileError
from tests.processes import finish, started, wait_for
from tests.store.runs import command, running

RUN = """
import sys, torch, netwright as nw
torch.manual_seed(0)
state = {"weights": torch.zeros(int(sys.argv[2]))}
with nw.Checkpointer(sys.argv[1], {"state": state}, every=1, keep=1) as checkpoints:
    print("from", checkpoints.steps, flush=True)
    while checkpoints.steps < 4:
        state["weights"] += torch.rand(())
        checkpoints.step()
print("sum", state["weights"][0].item())
"""


class Store:
    def __init__(self, log):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.log, command = log, ["-m", "moto.server", "-H", "127.0.0.1", "-p", str(self.port)]
        with log.open("w") as file:
            self.process = subprocess.Popen([sys.executable, *command], stdout=file, stderr=file)
        while True:
            assert self.process.poll() is None, log.read_text()
            with suppress(ConnectionError), socket.create_connection(("127.0.0.1", self.port)):
                break
            time.sleep(0.1)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("store") / "log")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        settings = {"ENDPOINT_URL": f"http://127.0.0.1:{store.port}", "DEFAULT_REGION": "us-east-1"}
        settings |= {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test", "MAX_ATTEMPTS": "1"}
        for name, value in (settings | {"EC2_METADATA_DISABLED": "true"}).items():
            patch.setenv(f"AWS_{name}", value)
        patch.setenv("NO_PROXY", "127.0.0.1")
        patch.setenv("no_proxy", "127.0.0.1")
        s3fs.S3FileSystem.clear_instance_cache()  # these may be for the port of an earlier server
        store.files = fsspec.filesystem("s3", use_listings_cache=False)
        yield store
    store.process.kill()
    store.process.wait()


@pytest.fixture
def bucket(store):
    store.files.mkdir(name := uuid.uuid4().hex)
    return f"s3://{name}"


def names(store, url):
    return [path.rpartition("/")[2] for path in store.files.ls(url) if "/." not in path]


def test_a_key_is_read_by_ranges(store, bucket):
    state = {"big": np.arange(2_000_000.0), "small": {1: torch.arange(3)}}
    nw.save(state, url := f"{bucket}/a folder/é.safetensors")
    np.testing.assert_array_equal(nw.load(url, mmap=True)["big"], state["big"])
    # Damage in the other entry would be noticed if that were fetched.
    data = bytearray(store.files.cat_file(url))
    data[len(data) // 2] ^= 1
    store.files.pipe_file(url, bytes(data))
    before = len(store.log.read_text())
    assert nw.load(url, key="small")[1].tolist() == [0, 1, 2]
    assert set(re.findall(r'GET \S+safetensors .*" (\d+)', store.log.read_text()[before:])) == {
        "206"
    }
    with pytest.raises(nw.errors.ArchiveError, match="big"):
        nw.load(url)


def test_no_output_replaces_its_input_or_hides_a_run(bucket):
    with nw.Checkpointer(run := f"{bucket}/run", {"log": {"n": 1}}) as checkpoints:
        path = checkpoints.save(metrics={"loss": 1})
    with pytest.raises(ArgumentError, match="same as the input"):
        command("convert", path, "--key", "log", "-o", path.replace("s3:", "s3a:"))
    with pytest.raises(FileError, match="is a folder"):
        nw.save(1, run)
    with pytest.raises(FileError, match="is a URL"):
        command("inspect", run, "--plot", f"{bucket}/loss.png")
    assert nw.load(run, key="log") == {"n": 1}


def test_what_is_missing_is_named(bucket):
    with pytest.raises(MissingFileError, match="none.safetensors does not exist"):
        nw.load(f"{bucket}/none.safetensors")
    with pytest.raises(FileError, match="typo"), nw.Checkpointer(f"{bucket}typo/run", {}):
        pass


@pytest.mark.soak
def test_an_interrupted_upload_is_no_checkpoint(store, bucket):
    size = 28_000_000  # uploaded in parts
    with started("-c", RUN, url := f"{bucket}/run", size) as process:
        wait_for(process, "from")
        while "000000002.safetensors?uploads" not in store.log.read_text():
            assert process.poll() is None, process.errors()
            time.sleep(0.005)
        process.kill()
    assert names(store, url) == ["step-000000001.safetensors"]
    resumed = finish("-c", RUN, url, size).split()
    assert resumed[:2] == ["from", "1"]
    assert resumed[2:] == finish("-c", RUN, f"{bucket}/whole", 1).split()[2:]
    assert names(store, url) == ["step-000000004.safetensors"]


def test_an_outage_prunes_nothing(store, bucket):
    url, state = f"{bucket}/run", {"count": 1}
    rule = {"Effect": "Deny", "Principal": "*", "Action": "s3:PutObject"}
    refuse = json.dumps({"Statement": [rule | {"Resource": f"arn:aws:s3:::{bucket[5:]}/*"}]})

    def run():
        with nw.Checkpointer(url, {"state": state}, every=1, keep=1) as checkpoints:
            checkpoints.step()
            checkpoints.save()
            store.files.call_s3("put_bucket_policy", Bucket=bucket[5:], Policy=refuse)
            state["count"] = 2
            checkpoints.step()

    with pytest.raises(FileError, match="step-000000002.safetensors cannot be written"):
        run()
    assert nw.load(f"{url}/step-000000001.safetensors", key="state") == {"count": 1}


def test_a_chain_is_written_rebased_and_pruned_in_the_store(store, bucket):
    url, table = f"{bucket}/run[1]", torch.zeros(1000, 16)
    nw.save(0, other := f"{bucket}/run1/step-000000001.safetensors")
    for stop in 3, 7:
        with nw.Checkpointer(url, {"t": table.zero_()}, every=1, incremental=True) as checkpoints:
            while checkpoints.steps < stop:
                table[checkpoints.steps * 100 :][:250] += 1
                checkpoints.step()
    assert torch.equal(nw.load(url, key="t"), table)
    assert table.sum() == 7 * 250 * 16
    sizes = [item["size"] for item in store.files.ls(url, detail=True)]
    assert len(sizes) < 7
    assert sizes[0] > table.nbytes > 2 * sizes[-1]
    assert nw.load(other) == 0


@pytest.mark.soak
def test_shards_go_to_the_store_and_come_back_on_one_rank(store, bucket, tmp_path):
    script = tmp_path / "run.py"
    script.write_text(
        "import sys, torch, netwright as nw\n"
        "from torch.distributed.fsdp import fully_shard\n"
        "torch.distributed.init_process_group('gloo')\n"
        "torch.manual_seed(0)\n"
        "mesh = torch.distributed.device_mesh.init_device_mesh('cpu', (2,))\n"
        "model = fully_shard(torch.nn.Linear(5, 5), mesh=mesh)\n"
        "with nw.Checkpointer(sys.argv[1], {'model': model}, every=1, keep=1) as checkpoints:\n"
        "    checkpoints.step(), checkpoints.step()\n"
        "torch.distributed.destroy_process_group()\n"
    )
    finish(script, url := f"{bucket}/run", ranks=2)
    assert names(store, url) == ["step-000000002.safetensors"]
    store.files.pipe_file(
        f"{url}/step-000000003.safetensors/rank-00000-0.safetensors", b"uncommitted"
    )
    torch.manual_seed(0)
    expected, model = torch.nn.Linear(5, 5), torch.nn.Linear(5, 5)
    with nw.Checkpointer(url, {"model": model}) as checkpoints:
        assert checkpoints.steps == 2
    assert torch.equal(model.weight, expected.weight)


def test_a_run_asks_for_nothing_outside_its_prefix(store, bucket, monkeypatch):
    """The client is denied what a policy for "run/*" would deny. Only that folder is looked up."""
    call, denied = s3fs.S3FileSystem._call_s3, []

    async def guarded(self, method, *args, **options):
        key = options.get("Key", options.get("Prefix", ""))
        if not key.startswith("run/"):
            denied.append((method, key))
            raise PermissionError("Access Denied")
        return await call(self, method, *args, **options)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", guarded)
    start = len(store.log.read_text())
    for steps in [1, 2], [3]:
        with running(url := f"{bucket}/run", keep=2, incremental=True) as save:
            with pytest.raises(CheckpointError, match="in use"), running(url):
                pass
            for step in steps:
                save(step, {"model": {"w": np.full(9000, step / 2)}}, metrics={"loss": step})
    assert [own.metrics["loss"] for own in nw.checkpoints(url)] == [2, 3]
    command("average", url, "--last", 2, "-o", f"{url}/mean.safetensors")
    assert nw.load(f"{url}/mean.safetensors", key="w")[0] == 1.25
    assert set(denied) == {("head_object", "run")}
    listed = re.findall(r"list-type=2.*?prefix=([^& ]*)", store.log.read_text()[start:])
    assert listed
    assert all(prefix.startswith("run/") for prefix in listed)
