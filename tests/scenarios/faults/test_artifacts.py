"""Artifacts that meet a full disk, or are corrupt on the device."""

import os

import pytest
from support.artifacts import LOCK, sha256

from provision.store import Store


def test_a_full_disk_on_the_controller(project, site, deb):
    project.store.mkdir()
    script = 'mount -t tmpfs -o size=500k tmpfs "$PROVISION_STORE" && exec "$@"'
    result = project.run("unshare", "-rm", "sh", "-c", script, "sh", *LOCK, expect=1)
    assert result.causes() == ["disk-full"] and "controller" in result.out
    assert not (project.root / "provision.lock").exists()


@pytest.mark.lab
def test_a_corrupt_part_on_the_device_is_sent_again(device, project, deb):
    inbox = "/var/lib/provision/inbox"
    device.sh(f"mkdir -p {inbox}; head -c 5000 /dev/zero >{inbox}/{sha256(deb)}")
    project.inventory(device, roles=["tool"])
    result = project.provision("apply")
    assert "corrupt on the device" in result.err
    device.sh("dpkg --verify tool && test -s /opt/tool")


@pytest.mark.lab
def test_an_artifact_that_rots_in_the_store_never_goes_live(device, project):
    model = project.root / "model"
    model.write_bytes(os.urandom(5 << 20))
    project.role("tool", '[[files]]\nsource = "model"\npath = "/opt/model"')
    project.inventory(device, roles=["tool"])
    project.provision("lock")
    store, pinned = Store(project.store), sha256(model)
    store.path(pinned).unlink()
    store.path(pinned).write_bytes(bytes(5 << 20))
    # A stand-in for a disk's rot, which leaves the file's times as they were noted.
    store.adopt(store.path(pinned), "model", pinned)

    assert project.provision("apply", expect=1).causes() == ["artifact-corrupt"]
    device.sh("test ! -e /opt/model")
    project.provision("apply")
    assert device.sh("sha256sum /opt/model").stdout.startswith(pinned)
