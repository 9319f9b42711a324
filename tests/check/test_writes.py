"""What a checked script writes is undone or never arrives, whatever it writes with."""

import http.server
import os
import platform
import subprocess
import sys
import threading

import pytest

from netwright.check import _audit
from netwright.check._journal import journal
from netwright.check._seccomp import watched_thread


def contents(folder):
    return {p: (p.is_symlink(), p.is_file() and p.read_bytes()) for p in folder.rglob("*")}


@pytest.mark.parametrize("native", [False, True])
def test_permissions_are_put_back(tmp_path, native):
    if native and platform.machine() != "x86_64":
        pytest.skip("the filter is for that processor")
    paths = tmp_path / "file", tmp_path / "folder"
    paths[0].touch(0o640)
    paths[1].mkdir(0o750)
    before = [path.stat().st_mode for path in paths]
    script = "import os, sys; [os.chmod(path, 0o500) for path in sys.argv[1:]]"
    with journal() as folder, watched_thread(folder) as thread:
        if native:
            thread.submit(subprocess.check_call, ["chmod", "500", *paths]).result()
        else:
            environment = os.environ | _audit.environment(folder)
            subprocess.check_call([sys.executable, "-c", script, *paths], env=environment)
        assert {path.stat().st_mode & 0o777 for path in paths} == {0o500}
    assert [path.stat().st_mode for path in paths] == before


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the filter is for that processor")
def test_the_writes_of_native_programs_are_undone_and_those_of_others_stay(tmp_path):
    names = "replaced", "appended", "cut", "moved", "other", "tree/deep/file", "kept/file", "target"
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name[:3])
        os.utime(tmp_path / name, (0, 0))
    (tmp_path / "link").symlink_to("target")
    before = contents(tmp_path)
    script = """
        echo > /dev/null
        echo new > replaced; echo more >> appended; truncate -s 0 cut; mv moved other; rm -r tree
        mv kept elsewhere; echo new > link; mkdir -p new/folder; ln -s cut new/link
    """
    with journal() as folder, watched_thread(folder) as thread:
        thread.submit(subprocess.run, ["sh", "-ec", script], cwd=tmp_path, check=True).result()
        assert (tmp_path / "target").read_text() == "new\n"
        (tmp_path / "meanwhile").write_text("mine")
    assert contents(tmp_path) == before | {tmp_path / "meanwhile": (False, b"mine")}


UPLOADS = """
import sys, urllib.request, fsspec
from fsspec.implementations.local import LocalFileSystem

class Store(LocalFileSystem):
    protocol = "store"

fsspec.register_implementation("store", Store)
store = fsspec.filesystem("store")
with store.open("result", "w") as file:
    file.write("new")
store.pipe_file("result", b"new")
store.put_file(sys.executable, "result")
store.mv("result", "moved")
store.rm("result")
with store.open("result") as file:
    print(file.read())
for method in "GET", "PUT", "DELETE":
    try:
        urllib.request.urlopen(urllib.request.Request(sys.argv[1], method=method))
    except OSError as error:
        print(error)
"""


def test_no_write_reaches_a_url(tmp_path):
    class Store(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            heard.append(self.command)
            self.send_response(200)
            self.end_headers()

        do_PUT = do_DELETE = do_GET

    heard = []
    (tmp_path / "result").write_text("old")
    with http.server.HTTPServer(("127.0.0.1", 0), Store) as server, journal() as folder:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        command = sys.executable, "-c", UPLOADS, f"http://127.0.0.1:{server.server_port}/result"
        environment = os.environ | _audit.environment(folder) | {"no_proxy": "*"}
        printed = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
        server.shutdown()
        assert contents(tmp_path) == {tmp_path / "result": (False, b"old")}
    assert (heard, printed.splitlines()[0]) == (["GET"], "b'old'")
    assert printed.count("cannot undo a write to 127.0.0.1") == 2
