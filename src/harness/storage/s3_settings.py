"""Which AWS settings a library other than boto3, such as DALI, would get wrong."""

import ipaddress
import os
from urllib.parse import urlparse

from harness.storage.s3_client import Access, client_for

_first: dict[str, str | None] = {}


def why_only_boto(access: Access) -> str | None:
    endpoint, variable = client_for(access).meta.endpoint_url, os.environ.get("AWS_ENDPOINT_URL")
    host = urlparse(endpoint).hostname or ""
    if access.anonymous:
        return "DALI's reader can't be told to read S3 without keys"
    if variable != _first.setdefault("endpoint", variable):
        return "DALI's reader keeps the first AWS_ENDPOINT_URL that this process had"
    if not variable and host.endswith((".amazonaws.com", ".amazonaws.com.cn")):
        return None
    if variable != endpoint:
        return "DALI's reader takes its endpoint from AWS_ENDPOINT_URL alone"
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return f"DALI's reader would look for the bucket at BUCKET.{host} (it needs an IP address)"
    return None
