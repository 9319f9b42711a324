"""Run exported folders in headless Chromium, through transformers.js."""

import json
import os
import queue
import shutil
import subprocess
import tempfile
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.processes import kill

HERE = Path(__file__).parent
CHROMIUM = shutil.which("chromium")
FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    *(["--no-sandbox"] if os.geteuid() == 0 else []),
]


def install():
    command = ["npm", "install", "--no-package-lock", "--ignore-scripts", "--no-audit", "--no-fund"]
    subprocess.run(command, cwd=HERE, check=True)


def in_browser(folder, **job):
    """Return what `browser.html` reports for a job, in a browser of its own."""
    results = queue.Queue()

    class Handler(SimpleHTTPRequestHandler):
        def translate_path(self, path):
            root, _, rest = path.partition("?")[0].lstrip("/").partition("/")
            return str({"models": Path(folder).parent}.get(root, HERE) / rest)

        def do_POST(self):
            results.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

        def log_message(self, *_):
            pass

    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile,
    ):
        threading.Thread(target=server.serve_forever).start()
        job = json.dumps(job | {"model": Path(folder).name}).encode().hex()
        url = f"http://127.0.0.1:{server.server_port}/here/browser.html#{job}"
        command = [CHROMIUM, *FLAGS, f"--user-data-dir={profile}", url]
        browser = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        try:
            result = results.get(timeout=600)
        finally:
            kill(browser)
            server.shutdown()
    assert "error" not in result, result["error"]
    return result
