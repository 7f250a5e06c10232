"""A real S3 server on 127.0.0.1, behind a relay that can cut its connections."""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import threading
import time
import urllib.request
from pathlib import Path

import pytest

USER, PASSWORD = "dummy-user", "dummy-password"


class Relay:
    """Passes connections on to a port, and counts their bytes.

    Once `sent` has reached `cut_at`, or `received` has reached `cut_replies_at`, it drops every connection.
    """

    def __init__(self, port):
        self._port, self._listener = port, socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.reset()
        threading.Thread(target=self._accept, daemon=True).start()

    def reset(self):
        self.sent = self.received = 0
        self.cut_at = self.cut_replies_at = float("inf")

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(("127.0.0.1", self._port))
                for way in ((client, server, "sent"), (server, client, "received")):
                    way[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pass_on, args=way, daemon=True).start()

    def _pass_on(self, source, target, counter):
        with contextlib.suppress(OSError):
            while content := source.recv(1 << 16):
                setattr(self, counter, getattr(self, counter) + len(content))
                if self.sent >= self.cut_at or self.received >= self.cut_replies_at:
                    break
                target.sendall(content)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
        source.close()


def _wait_until_ready(url, server):
    opener, deadline = urllib.request.build_opener(urllib.request.ProxyHandler({})), time.monotonic() + 60
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), opener.open(f"{url}/minio/health/cluster", timeout=5):
            return
        time.sleep(0.05)
    pytest.fail("MinIO did not start")


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """The `Relay` to a MinIO server. S3 clients reach it by default, in processes that tests start too."""
    program = shutil.which("minio", path=Path(__file__).parents[1] / ".venv-minio/bin") or shutil.which(
        "minio"
    )
    if program is None:
        pytest.skip("needs MinIO, which `make .venv-minio/bin/minio` installs")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    folder = tmp_path_factory.mktemp("minio")
    settings = {"MINIO_ROOT_USER": USER, "MINIO_ROOT_PASSWORD": PASSWORD, "HOME": str(folder)}
    settings |= dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
    command = [program, "server", "--quiet", "--address", f"127.0.0.1:{port}", folder / "data"]
    with subprocess.Popen(command, env=settings, stdout=subprocess.DEVNULL) as server:
        try:
            _wait_until_ready(f"http://127.0.0.1:{port}", server)
            with pytest.MonkeyPatch.context() as patch, contextlib.closing(Relay(port)) as relay:
                for name in [name for name in os.environ if name.startswith("AWS_")]:
                    patch.delenv(name)
                for name, value in {
                    "AWS_ENDPOINT_URL": relay.url,
                    "AWS_ACCESS_KEY_ID": USER,
                    "AWS_SECRET_ACCESS_KEY": PASSWORD,
                    "AWS_DEFAULT_REGION": "us-east-1",
                    "AWS_CONFIG_FILE": os.devnull,
                    "AWS_EC2_METADATA_DISABLED": "true",
                    "AWS_MAX_ATTEMPTS": "1",
                    "no_proxy": "127.0.0.1",
                }.items():
                    patch.setenv(name, value)
                yield relay
        finally:
            server.kill()


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """The URL of a new, empty bucket, such as "s3://test-1a2b"."""
    import s3fs

    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)  # it would wait long for a connection that was cut
    s3_server.reset()
    s3fs.S3FileSystem().mkdir(name := f"test-{secrets.token_hex(6)}")
    yield f"s3://{name}"
    s3_server.reset()
