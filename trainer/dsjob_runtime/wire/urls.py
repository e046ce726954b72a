"""Which URLs can hold a run, and how they are told from paths."""

import re

# The package that gives fsspec each scheme.
PACKAGES = {
    **dict.fromkeys(("s3", "s3a"), "s3fs"),
    **dict.fromkeys(("gs", "gcs"), "gcsfs"),
    **dict.fromkeys(("az", "abfs", "abfss"), "adlfs"),
    "oci": "ocifs",
    "oss": "ossfs",
}
# The variables that those packages take secrets from. They are redacted however they were set.
CREDENTIALS = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AZURE_CLIENT_SECRET",
    "AZURE_STORAGE_ACCOUNT_KEY",
    "AZURE_STORAGE_CLIENT_SECRET",
    "AZURE_STORAGE_CONNECTION_STRING",
    "AZURE_STORAGE_SAS_TOKEN",
    "FSSPEC_S3_KEY",
    "FSSPEC_S3_SECRET",
    "FSSPEC_S3_TOKEN",
)

# It includes mistyped URLs, which must not become folders.
_URL = re.compile(rf".*://|\s*([a-z][a-z0-9+]*:/|({'|'.join(PACKAGES)})(:|\W?//))", re.I | re.S)
_BUCKET = re.compile(r"[A-Za-z0-9][\w.-]*", re.ASCII)
_WITH_ACCOUNT = ("abfs", "abfss", "oci")  # their bucket may be CONTAINER@ACCOUNT


def is_url(location: object) -> bool:
    """Return whether `location` is meant as a URL, even a malformed one."""
    return isinstance(location, str) and bool(_URL.match(location))


def url_problem(url: str) -> str | None:
    """Return why a run can't be at `url`. The URL is not quoted: it may hold a password."""
    scheme, found, rest = url.partition("://")
    bucket, _, prefix = rest.partition("/")
    if not found:
        return "is not a valid URL. Write it as s3://bucket/prefix, or begin a path with ./"
    if scheme not in PACKAGES:
        known = ", ".join(f"{name}://" for name in PACKAGES)
        return f"has a scheme that dsjob doesn't support. Give a path, or one of {known}"
    names = bucket.split("@", 1) if scheme in _WITH_ACCOUNT else [bucket]
    if "?" in rest or ("@" in bucket and not all(map(_BUCKET.fullmatch, names))):
        return "must have no credentials or query. Set those as environment variables"
    if not all(map(_BUCKET.fullmatch, names)):
        return f"needs the name of a bucket after {scheme}://. An endpoint goes in the environment"
    if not prefix.strip("/"):
        return f"needs a prefix of its own after the bucket, as in {scheme}://bucket/runs/first"
    parts = prefix.removesuffix("/").split("/")
    if {"", ".", ".."} & {part.strip() for part in parts} or url != url.strip():
        return "must have no empty, . or .. part in its prefix, and no space at its end"
    if re.search(r"[*#\[\]\\]|::|\$\(", prefix) or not prefix.isprintable():
        return r"must have none of * # [ ] \ :: or $( in its prefix, and no control character"
    return None


def source_problem(url: str) -> str | None:
    """Return why nothing can be read from `url`. A model may be at the top of its bucket."""
    return url_problem(f"{url.rstrip('/')}/file")


def package_for(url: str) -> str:
    return PACKAGES[url.partition("://")[0]]


def missing_package(url: str) -> str:
    """Return what to install for `url`."""
    package = package_for(url)
    return f"needs the Python packages fsspec and {package}: pip install fsspec {package}"
