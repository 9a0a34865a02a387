"""The files here are not called test_*, since only tests/storage/test_buckets.py may start them."""

import os
import tempfile
import threading

import pytest

from tests.storage.buckets import server
from tests.storage.buckets.children import shorten
from tests.storage.buckets.network import PORT, Network


@pytest.fixture(scope="session", autouse=True)
def _network(tmp_path_factory):
    with server.running(tmp_path_factory.mktemp("server")), Network() as network:
        threading.Thread(target=network.serve_forever, daemon=True).start()
        server.point_clients_at(PORT)
        os.environ["TMPDIR"] = tempfile.tempdir = str(tmp_path_factory.mktemp("t"))
        shorten()
        yield network
        network.mend()
        network.shutdown()


@pytest.fixture(autouse=True)
def network(_network):
    _network.reset()
    yield _network
    _network.mend()


@pytest.fixture
def url(request):
    """A folder in a new bucket. Requests for `gs://` reach the server without keys."""
    scheme = getattr(request, "param", "s3")
    return f"{scheme}://{server.new_bucket(['*'] if scheme == 'gs' else [])}/run"
