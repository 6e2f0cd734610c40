"""A venv is filled beside the live one, verified, and only then switched."""

import os
import shutil

import pytest
from support.app import App
from support.servers import closed_port
from support.wheels import make_wheel

from provision.lab.host import native_arch
from provision.lab.installers import make_installer

pytestmark = pytest.mark.lab


def test_a_venv_that_fails_or_aborts_is_not_switched_to(device, project, app):
    project.inventory(device, roles=["app"])
    app.release("1.0")
    project.provision("apply")

    app.release("2.0", "import no_such_module")
    failed = project.provision("apply", expect=1)
    assert failed.checks()["import app"] == "failed"
    assert "no_such_module" in failed.text

    app.release("3.0", "import os; os.abort()")
    aborted = project.run("pyinfra", "-y", "inv.py", "deploy.py")
    assert aborted.code and "SIGABRT" in aborted.text
    assert app.live(device) == "1.0"


def test_no_venv_is_switched_unless_all_verify(device, project, app):
    other = App(project, app.path + "-other", role="other")
    project.inventory(device, roles=["app", "other"])
    app.release("1.0")
    other.release("1.0")
    project.provision("apply")
    app.release("2.0")
    other.release("2.0", venv='checks = ["exit 3"]')
    assert (
        project.provision("apply", expect=1).causes(severity="warning").count("not-switched") == 2
    )
    assert (app.live(device), other.live(device)) == ("1.0", "1.0")


def test_a_failed_or_unreachable_device_stops_no_other(device, lab, project, app):
    blocked = lab.device("plain", name="blocked")
    blocked.sh(f"mkdir -p {app.path}; echo mine >{app.path}/notes")
    gone = "gone", {**device.host_data, "ssh_port": closed_port()}
    project.inventory(gone, blocked, device, roles=["app"])
    app.release("1.0")
    result = project.provision("apply", expect=1)
    assert result.statuses == {"gone": "unreachable", "blocked": "failed", device.name: "changed"}
    assert result.causes("blocked") == ["path-taken"]
    assert blocked.sh(f"cat {app.path}/notes").stdout == "mine\n"

    app.release("2.0")
    report = project.run("pyinfra", "-y", "inv.py", "deploy.py")
    assert report.code and app.live(device) == "2.0"
    for row in "gone unreachable", "blocked failed", f"{device.name} changed":
        assert row in report.text
    assert project.provision("apply", "--limit", "gone", expect=3).statuses == {
        "gone": "unreachable"
    }


def test_one_changed_package_is_all_that_is_sent_and_stored(device, project, app, relay):
    link = relay(device)
    project.inventory(link.host, roles=["app"])
    ballast = {"app/weights.bin": os.urandom(5_000_000)}
    app.release("1.0", files=ballast)
    project.provision("apply")
    make_wheel(app.wheels, "extra")
    app.release(
        "1.0", files=ballast, tables=f'[[venvs]]\npath = "{app.path}"\npackages = ["extra"]'
    )
    link.sent = 0
    assert project.provision("apply").device()["changes"] == [
        f"update {app.path}: extra none -> 1.0"
    ]
    assert link.sent < 100_000, "neither the wheel nor the agent is sent again"
    assert device.sh(f"stat -c %h {app.site(device)}/app/weights.bin").stdout == "2\n"
    assert app.live(device) == "1.0"

    device.sh("truncate -s 1000 /run/provision/agent")
    assert project.provision("apply").statuses == {device.name: "ok"}
    assert link.sent > 100_000


def test_users_get_bytecode_and_can_activate_but_not_write(device, project, app):
    project.inventory(device, roles=["app"])
    app.release("1.0")
    project.provision("apply")
    script = f". {app.path}/bin/activate; command -v app; python -v -c 'import app' 2>&1"
    said = device.sh(script, user="lab").stdout
    assert said.startswith(f"{app.path}/bin/app\n") and "Error" not in said
    assert any("app/__pycache__" in line and "code object" in line for line in said.splitlines())
    assert device.sh(f"find {app.path}/ -writable", user="lab").stdout == ""


def test_a_locked_project_provisions_a_new_device_from_the_store_alone(lab, project, app, site):
    index = site.publish(make_wheel(project.root / "published", "remote"))
    installer = make_installer(
        "cudss", "0.7.1", "tegra", arch=native_arch(), into=project.root / "debs"
    )
    app.release("1.0")
    role = (project.root / "roles/app/role.toml").read_text()
    role = role.replace("index = false", f'index = "{index}"').replace(
        '["app==', '["remote", "app=='
    )
    project.role("app", 'needs = ["cudss"]\n' + role)
    source = {"cudss_source": str(installer.relative_to(project.root))}
    project.inventory(lab.device("orin"), roles=["app"], **source)
    project.provision("lock")

    site.close()
    for folder in "debs", "wheels":
        shutil.rmtree(project.root / folder)
    new = lab.device("orin")
    project.inventory(new, roles=["app"], **source)
    dead = f"http://127.0.0.1:{closed_port()}"
    result = project.provision("apply", "--locked", env={"https_proxy": dead, "no_proxy": ""})
    assert result.checks()["load libcudss.so.0"] == "passed"
    assert app.live(new) == "1.0"
    new.sh(f"{app.path}/bin/python -c 'import remote'")


def test_the_dependency_check_fails_once_a_venv_that_passed_it_is_changed(device, project, app):
    project.inventory(device, roles=["app"])
    app.release("7.0", helper="7.0")
    assert project.provision("apply").checks()["dependencies"] == "passed"
    assert project.provision("verify").checks()["dependencies"] == "passed"
    metadata = f"{app.site(device)}/app-7.0.dist-info/METADATA"
    device.sh(f"sed -i s/helper==7.0/helper==8.0/ {metadata}")
    result = project.provision("verify", expect=1)
    assert (result.checks()["dependencies"], result.causes()) == ("failed", ["dependency-conflict"])


def test_system_site_packages_are_seen_only_when_asked_for(device, project, app):
    device.sh("mkdir -p /usr/lib/python3/dist-packages; : >/usr/lib/python3/dist-packages/ours.py")
    project.inventory(device, roles=["app"])
    app.release("1.0", "import ours")
    project.provision("apply", expect=1)
    app.release("1.0", "import ours", venv="system_site_packages = true")
    assert project.provision("apply").checks()["import app"] == "passed"


def test_what_a_dropped_role_left_is_reported_and_kept(device, project, app):
    app.release("1.0")
    project.role("nothing", "")
    project.inventory(device, roles=["app"])
    project.provision("apply")
    project.inventory(device, roles=["nothing"])
    (finding,) = project.provision("apply").findings()
    assert finding["cause"] == "leftover" and app.path in finding["message"]
    assert app.live(device) == "1.0"


def test_an_unfit_wheel_is_refused_before_a_byte_is_uploaded(lab, project, app, relay):
    orin = lab.device("orin")
    link = relay(orin)
    files = {"torch/__init__.py": "", "torch/version.py": "cuda = None", "x": os.urandom(2**21)}
    make_wheel(app.wheels, "torch", "2.8.0", files)
    project.role("ml", '[[venvs]]\npath = "/opt/ml"\npackages = ["torch"]\nfind_links = ["wheels"]')
    project.inventory(link.host, roles=["jetpack", "ml"])
    result = project.provision("apply", expect=1)
    assert (result.causes(), result.device()["changes"]) == (["cpu-only-wheel"], [])
    assert link.sent < 500_000
    orin.sh("test ! -e /var/lib/provision")
