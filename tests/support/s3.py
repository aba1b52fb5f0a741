"""S3 servers on loopback, and putting data there."""

import json
import os
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.support.command import free_ports, wait_for

KEYS = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_PROFILE": None,
    "AWS_ENDPOINT_URL_S3": None,
}


def point_at(url):
    """Set this process's AWS variables so that they reach only this server."""
    for name, value in (KEYS | {"AWS_ENDPOINT_URL": url}).items():
        os.environ.pop(name, None)
        os.environ.update({name: value} if value else {})


def _seaweedfs(program, port, other_ports, folder):
    keys = [{"accessKey": "testing", "secretKey": "testing"}]
    identities = [
        {"name": "tests", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]},
        {"name": "anonymous", "actions": ["Read", "List"]},
    ]
    (folder / "keys.json").write_text(json.dumps({"identities": identities}))
    ports = [
        f"-{part}.port{kind}={other_ports.pop()}"
        for part in ("master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    return [
        *(program, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
        *("-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=500", *ports),
        *("-s3", f"-s3.port={port}", f"-s3.port.grpc={other_ports.pop()}", "-s3.port.iceberg=0"),
        f"-s3.config={folder / 'keys.json'}",
    ]


@contextmanager
def serving(folder):
    """Run a server and yield its URL: SeaweedFS if HARNESS_TEST_WEED names it, else moto."""
    (port, *other_ports), weed = free_ports(8), os.environ.get("HARNESS_TEST_WEED")
    moto = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    command = _seaweedfs(weed, port, other_ports, folder) if weed else moto
    url = f"http://127.0.0.1:{port}"
    with (folder / "log").open("wb") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)

    def is_up():
        assert server.poll() is None, (folder / "log").read_text()
        with suppress(BotoCoreError, ClientError):
            # SeaweedFS takes its first bucket at once, and then fails further ones for about 15 s.
            return [upload(url, {"probe": b"x"}) for _ in range(2)]

    try:
        wait_for(is_up)
        yield url
    finally:
        server.kill()
        server.wait()


def upload(url, contents, prefix=""):
    """Put a folder, or bytes by key, into a new bucket, and return its s3:// path."""
    if not isinstance(contents, dict):
        files = (path for path in contents.rglob("*") if path.is_file())
        contents = {path.relative_to(contents).as_posix(): path.read_bytes() for path in files}
    client = boto3.Session("testing", "testing", region_name="us-east-1").client(
        "s3", endpoint_url=url, config=Config(retries={"total_max_attempts": 1})
    )
    bucket = f"test-{uuid.uuid4().hex[:12]}"
    client.create_bucket(Bucket=bucket)

    def put(key):
        client.put_object(Bucket=bucket, Key=prefix + key, Body=contents[key], ACL="public-read")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(put, contents))
    return f"s3://{bucket}/{prefix}"
