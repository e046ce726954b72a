"""Data from a real S3 server, SeaweedFS, on loopback."""

import gzip
import io
import json

import pyarrow.parquet
import pytest
import s3fs

from dsjob_runtime.failures import JobError
from tests import s3
from tests.train_jobs import GPT, TEXT
from tests.training import open_gpt

pytestmark = pytest.mark.slow

s3_server, bucket = s3.s3_server, s3.bucket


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


def test_the_server_honours_conditional_writes(bucket):
    def put(**condition):
        return bucket.call_s3("put_object", Bucket="data", Key="a", Body=b"a", **condition)["ETag"]

    tag = put(IfNoneMatch="*")
    for condition in ({"IfNoneMatch": "*"}, {"IfMatch": '"0"'}):
        with pytest.raises(OSError, match="pre-conditions"):
            put(**condition)
    put(IfMatch=tag)
