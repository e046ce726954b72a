"""Data from a real S3 server, SeaweedFS, on loopback."""

import contextlib
import gzip
import io
import json
import os
import shutil
import subprocess

import pyarrow.parquet
import pytest
import s3fs

from dsjob_runtime.failures import JobError
from dsjob_runtime.host.ports import reserved_port
from tests.cluster import clusters
from tests.helpers import eventually, unavailable
from tests.train_jobs import GPT, TEXT
from tests.training import open_gpt

pytestmark = pytest.mark.slow

HOST = "127.0.0.1"


def seaweedfs():
    folder = clusters.CACHE / "seaweedfs"
    if not (program := shutil.which("weed", path=f"{os.environ['PATH']}:{folder}/bin")):
        if not shutil.which("micromamba"):
            unavailable("It needs SeaweedFS's weed, or micromamba to install it")
        clusters.run("micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", "seaweedfs")
    return program or folder / "bin" / "weed"


@pytest.fixture
def ports():
    with contextlib.ExitStack() as stack:
        yield {
            f"{part}.port{kind}": stack.enter_context(reserved_port(HOST))
            for part in ("master", "volume", "filer", "s3")
            for kind in ("", ".grpc")
        }


@pytest.fixture
def bucket(ports, tmp_path, monkeypatch):
    for name, value in {
        "AWS_ACCESS_KEY_ID": "key",
        "AWS_SECRET_ACCESS_KEY": "secret",
        "AWS_ENDPOINT_URL": f"http://{HOST}:{ports['s3.port']}",
        "AWS_EC2_METADATA_DISABLED": "true",
    }.items():
        monkeypatch.setenv(name, value)
    flags = [f"-{name}={port}" for name, port in ports.items()]
    flags += [f"-ip={HOST}", "-dir=.", "-s3", "-s3.port.iceberg=0", "-master.telemetry=false"]
    flags += ["-master.volumeSizeLimitMB=16", "-master.raftHashicorp", "-master.electionTimeout=1s"]
    with (tmp_path / "log").open("w") as log:
        server = subprocess.Popen([seaweedfs(), "server", *flags], cwd=tmp_path, stderr=log)
    try:
        system = s3fs.S3FileSystem(skip_instance_cache=True)

        def is_up():
            with contextlib.suppress(Exception):
                system.mkdir("data")
                return True

        eventually(is_up, what=(tmp_path / "log").read_text)
        yield system
    finally:
        server.kill()
        server.wait()
        s3fs.S3FileSystem.clear_instance_cache()


def test_files_folders_and_globs_come_from_a_bucket(bucket, tmp_path, monkeypatch):
    first, second, third = (part + "\n" for part in TEXT[:-1].split("\n", 2))
    pyarrow.parquet.write_table(pyarrow.table({"text": [third]}), table := io.BytesIO())
    bucket.pipe(
        {
            "data/set/a.txt": first.encode("utf-8-sig"),
            "data/set/b/b.jsonl.gz": gzip.compress(json.dumps({"text": second}).encode()),
            "data/set/c.parquet": table.getvalue(),
            "data/set/_SUCCESS": b"",
            "data/bad.jsonl": b'{"text": "a"}\n{"text": b}\n',
        }
    )
    (tmp_path / "local.txt").write_text(TEXT)

    def digest(*paths):
        data = {"paths": list(paths), "sequenceLength": 32}
        return open_gpt(GPT["gpt"] | {"data": data}, tmp_path).data_fingerprints()

    expected = digest("local.txt")
    assert digest("s3://data/set") == digest("s3://data/set/") == expected
    assert (
        digest("s3://data/set/a.txt", "s3://data/set/*/*.gz", "s3://data/**/*.parquet") == expected
    )

    def error(path):
        with pytest.raises(JobError) as raised:
            digest(path)
        assert raised.value.failure.reason == "InvalidData"
        return str(raised.value)

    assert "paths[0]: s3://data/bad.jsonl, line 2: not valid JSON" in error("s3://data/bad.jsonl")
    assert "No such file" in error("s3://data/absent.txt")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    s3fs.S3FileSystem.clear_instance_cache()
    assert "can't read s3://data/set/a.txt: The request signature" in error("s3://data/set/a.txt")
