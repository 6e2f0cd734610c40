"""When a large artifact in the store is hashed again."""

import os

import pytest

from provision.store import Store
from provision.store import store as store_module


@pytest.fixture
def stored(tmp_path):
    (tmp_path / "model").write_bytes(os.urandom(5 << 20))
    store = Store(tmp_path / "store")
    sha256 = store.add(tmp_path / "model").sha256
    return store.root, sha256


@pytest.mark.parametrize(("trusting", "reads"), [(True, 0), (False, 1)])
def test_only_a_trusting_store_spares_an_untouched_one(stored, monkeypatch, trusting, reads):
    root, sha256 = stored
    read = []
    monkeypatch.setattr(store_module, "sha256_of", lambda path: read.append(path) or sha256)
    assert Store(root, trusting).has(sha256) and len(read) == reads


def test_an_edit_that_sets_the_time_back_is_seen(stored):
    root, sha256 = stored
    path = Store(root).path(sha256)
    before = path.stat()
    path.chmod(0o600)
    with path.open("r+b") as file:
        file.write(b"other bytes")
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.touch()
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not Store(root, trusting=True).has(sha256) and not path.exists()
