"""A real S3 server, SeaweedFS, on loopback.

A test module takes the fixtures with `s3_server, bucket = s3.s3_server, s3.bucket`.
"""

import contextlib
import os
import shutil
import subprocess

import pytest
import s3fs

from dsjob_runtime.host.ports import reserved_port
from tests.cluster import clusters
from tests.helpers import eventually, unavailable

HOST = "127.0.0.1"
BUCKET = "data"
SECRET = "dummy-secret"  # long enough to be redacted


def seaweedfs():
    """Return the server's program, and install it if necessary."""
    folder = clusters.CACHE / "seaweedfs"
    if not (program := shutil.which("weed", path=f"{os.environ['PATH']}:{folder}/bin")):
        if not shutil.which("micromamba"):
            unavailable("It needs SeaweedFS's weed, or micromamba to install it")
        clusters.run("micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", "seaweedfs")
    return program or folder / "bin" / "weed"


def environment(endpoint):
    """Return the variables that point a client at `endpoint`, and nowhere else."""
    return {
        "AWS_ACCESS_KEY_ID": "key",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def client(endpoint):
    return s3fs.S3FileSystem(
        key="key",
        secret=SECRET,
        endpoint_url=endpoint,
        skip_instance_cache=True,
        use_listings_cache=False,
    )


@contextlib.contextmanager
def running(folder, host=HOST, volume_megabytes=64):
    """Run a server with the empty bucket BUCKET and its files in `folder`. Yield its endpoint."""
    with contextlib.ExitStack() as stack:
        ports = {
            f"{part}.port{kind}": stack.enter_context(reserved_port(host))
            for part in ("master", "volume", "filer", "s3")
            for kind in ("", ".grpc")
        }
        endpoint = f"http://{host}:{ports['s3.port']}"
        flags = [f"-{name}={port}" for name, port in ports.items()]
        flags += [f"-ip={host}", "-dir=.", "-s3", "-s3.port.iceberg=0", "-master.telemetry=false"]
        flags += [f"-master.volumeSizeLimitMB={volume_megabytes}", "-volume.max=200"]
        flags += ["-master.raftHashicorp", "-master.electionTimeout=1s"]
        with (folder / "log").open("w") as log:
            server = subprocess.Popen(
                [seaweedfs(), "server", *flags],
                cwd=folder,
                stderr=log,
                env=os.environ | environment(endpoint),  # it takes its only key from these
            )
        stack.callback(server.wait)
        stack.callback(server.kill)
        system = client(endpoint)

        def takes_objects():
            with contextlib.suppress(Exception):
                system.makedirs(BUCKET, exist_ok=True)
                system.pipe(f"{BUCKET}/probe", b"probe")
                system.rm_file(f"{BUCKET}/probe")
                return True

        eventually(takes_objects, what=(folder / "log").read_text)
        yield endpoint


@pytest.fixture(scope="module")
def s3_server(tmp_path_factory):
    """The endpoint of a server that a module's tests share."""
    with running(tmp_path_factory.mktemp("seaweedfs")) as endpoint:
        yield endpoint


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """A client of the server, with s3://data empty. This process's environment points there."""
    for name, value in environment(s3_server).items():
        monkeypatch.setenv(name, value)
    system = client(s3_server)
    yield system
    for path in system.find(BUCKET):
        system.rm_file(path)
    system.clear_multipart_uploads(BUCKET)
    s3fs.S3FileSystem.clear_instance_cache()
