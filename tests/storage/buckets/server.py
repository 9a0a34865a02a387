"""A real S3 server, MinIO, in a network namespace that has nothing but loopback."""

import contextlib
import fcntl
import hashlib
import hmac
import http.client
import json
import os
import pathlib
import re
import shutil
import socket
import struct
import subprocess
import time
import urllib.parse
import uuid

KEY, SECRET = "DUMMYKEYID4TESTS", "dummy-secret-for-tests"
PORT = 9000
_INSTALLED = pathlib.Path(__file__).parents[3] / ".venv-minio/bin"


def program():
    return os.environ.get("MINIO") or shutil.which("minio", path=_INSTALLED) or shutil.which("minio")


def namespace_command():
    """Returns what to put before a command to run it in a new network namespace, or None if none can be made."""
    for command in (["unshare", "-n"], ["unshare", "-rn"]):
        if (
            shutil.which("unshare")
            and subprocess.run([*command, "true"], capture_output=True).returncode == 0
        ):
            return command
    return None


def enter_loopback():
    """Refuses to go on outside such a namespace, and brings its loopback interface up."""
    set_flags, up = 0x8914, 0x1
    if [name for _, name in socket.if_nameindex() if name != "lo"] or _routes():
        raise RuntimeError("Clients of a bucket run only inside `unshare -n`.")
    with socket.socket() as control:
        fcntl.ioctl(control, set_flags, struct.pack("16sH22x", b"lo", up))


def _routes():
    return pathlib.Path("/proc/net/route").read_text().splitlines()[1:]


def point_clients_at(port):
    """Replaces every setting of a cloud by dummy keys and an endpoint on loopback."""
    for name in [name for name in os.environ if re.match("AWS_|GOOGLE_|GCE_|.*_PROXY", name.upper())]:
        del os.environ[name]
    endpoint = f"http://127.0.0.1:{port}"
    os.environ.update(
        AWS_ENDPOINT_URL=endpoint,
        AWS_ALLOW_HTTP="true",
        AWS_ACCESS_KEY_ID=KEY,
        AWS_SECRET_ACCESS_KEY=SECRET,
        GOOGLE_BASE_URL=endpoint,
        GOOGLE_ALLOW_HTTP="true",
        GOOGLE_BEARER_TOKEN=SECRET,
        # With keys, no client asks for instance metadata. These see to it even without.
        AWS_EC2_METADATA_DISABLED="true",
        AWS_METADATA_ENDPOINT=endpoint,
        GCE_METADATA_HOST=f"127.0.0.1:{port}",
        GCE_METADATA_IP=f"127.0.0.1:{port}",
        NO_GCE_CHECK="true",
    )


@contextlib.contextmanager
def running(folder):
    enter_loopback()
    point_clients_at(PORT)
    settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "HOME": str(folder)}
    settings |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CI_CD": "on"}
    command = [program(), "server", "--quiet", "--address", f"127.0.0.1:{PORT}", f"{folder}/objects"]
    with subprocess.Popen(command, env=settings, stdout=subprocess.DEVNULL) as server:
        try:
            give_up = time.monotonic() + 60
            while not _answers():
                assert server.poll() is None and time.monotonic() < give_up, "MinIO has not started."
                time.sleep(0.1)
            yield
        finally:
            server.kill()


def _answers():
    with contextlib.suppress(OSError):
        return request("GET", "")[0] == 200
    return False


def request(method, path, body=b"", **query):
    """Sends a signed request straight to the server, so that the tests see a bucket without the package's client."""
    now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    target = urllib.parse.quote(f"/{path}")
    arguments = urllib.parse.urlencode(sorted(query.items()), quote_via=urllib.parse.quote)
    content = hashlib.sha256(body).hexdigest()
    headers = {"host": f"127.0.0.1:{PORT}", "x-amz-content-sha256": content, "x-amz-date": now}
    names, scope = ";".join(headers), f"{now[:8]}/us-east-1/s3/aws4_request"
    canonical = "\n".join([method, target, arguments, *map(":".join, headers.items()), "", names, content])
    text = "\n".join(["AWS4-HMAC-SHA256", now, scope, hashlib.sha256(canonical.encode()).hexdigest()])
    key = f"AWS4{SECRET}".encode()
    for part in (*scope.split("/"), text):
        key = hmac.digest(key, part.encode(), "sha256")
    headers["authorization"] = (
        f"AWS4-HMAC-SHA256 Credential={KEY}/{scope}, SignedHeaders={names}, Signature={key.hex()}"
    )
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", PORT)) as connection:
        connection.request(method, f"{target}?{arguments}", body, headers)
        response = connection.getresponse()
        return response.status, response.read()


def _checked(*arguments, **query):
    status, content = request(*arguments, **query)
    assert status < 300, content
    return content


def new_bucket(anyone_may=()):
    """Returns the name of a new bucket. Requests without keys may take the actions in `anyone_may`."""
    _checked("PUT", name := uuid.uuid4().hex)
    if anyone_may:
        resources = [f"arn:aws:s3:::{name}", f"arn:aws:s3:::{name}/*"]
        actions = [f"s3:{action}" for action in anyone_may]
        rule = {"Effect": "Allow", "Principal": {"AWS": ["*"]}, "Action": actions, "Resource": resources}
        _checked("PUT", name, json.dumps({"Version": "2012-10-17", "Statement": [rule]}).encode(), policy="")
    return name


def _path(url):
    return url.partition("://")[2]


def put(url, content):
    _checked("PUT", _path(url), content)


def get(url):
    return _checked("GET", _path(url))


def delete(url):
    _checked("DELETE", _path(url))


def keys(url):
    """Returns the names of all objects under `url`, relative to it."""
    bucket, _, prefix = f"{_path(url)}/".partition("/")
    found = []
    while True:
        page = _checked("GET", bucket, prefix=prefix, marker=found[-1] if found else "").decode()
        found += re.findall("<Key>(.*?)</Key>", page)
        if "<IsTruncated>true" not in page:
            return [key.removeprefix(prefix) for key in found]


def upload(folder, url):
    for path in folder.rglob("*"):
        if path.is_file():
            put(f"{url}/{path.relative_to(folder)}", path.read_bytes())
    return url


def download(url, folder):
    for key in keys(url):
        if key and not key.endswith("/"):
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            (folder / key).write_bytes(get(f"{url}/{key}"))
    return folder
