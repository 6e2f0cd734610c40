"""Pin the sources of `[[debs]]`, and refuse one that is not for this device."""

from provision.findings import Failure, Finding
from provision.lock.fetching import missing_source
from provision.lock.file import DebLock, same_elsewhere
from provision.lock.locker import Locker, NotLocked
from provision.platforms import DeviceClass, version_tuple
from provision.project.tables import Deb
from provision.secrets import without_credentials
from provision.store import Artifact, Store
from provision.store.download import changed_upstream
from provision.store.locations import is_url, local_path
from provision.store.progress import Progress

_DEB_ARCH = {"aarch64": "arm64", "x86_64": "amd64"}


def pin_deb(locker: Locker, deb: Deb, progress: Progress | None) -> DebLock:
    entry = locker.once((deb.source, deb.sha256), lambda: _entry(locker, deb, progress))
    locker.use("debs", entry)
    return entry


def _entry(locker: Locker, deb: Deb, progress: Progress | None) -> DebLock:
    source, remote = locker.source_name(deb.source), is_url(deb.source)
    path = local_path(locker.root, deb.source)
    present = not remote and path.is_file()
    sha256 = locker.store.hash_of(path) if present else deb.sha256
    if deb.sha256 not in (None, sha256):
        raise changed_upstream(deb.source, deb.sha256, sha256)
    entry = next((e for e in locker.lock.debs if e.source == source), None)
    if remote and locker.mode == "frozen":
        entry = entry or same_elsewhere(source, locker.lock.debs)
    if entry and sha256 in (None, entry.sha256) and not (remote and locker.mode == "upgrade"):
        return entry
    if locker.mode == "frozen":
        raise NotLocked(source)
    if not (remote or present):
        raise missing_source(deb.source)
    fetcher = locker.fetcher([], progress)
    artifact = fetcher.get(deb.source, sha256) if remote else locker.store.add(path)
    return _described(artifact, locker.store, source, without_credentials(deb.source))


def ensure_deb(locker: Locker, deb: Deb, entry: DebLock, progress: Progress | None) -> None:
    path = local_path(locker.root, deb.source)
    local = [path] if not is_url(deb.source) and path.is_file() else []
    fetcher = locker.fetcher([deb.source], progress)
    locker.once(entry.sha256, lambda: fetcher.ensure(entry, local))


def _described(artifact: Artifact, store: Store, source: str, shown: str) -> DebLock:
    from provision.lock.deb_control import read_control  # late: most runs pin nothing

    control = read_control(store.path(artifact.sha256), shown)
    # apt takes a file for a package only if its name ends in .deb.
    stem = artifact.filename.lstrip(".").removesuffix(".deb") or control["name"]
    return DebLock(
        name=control["name"],
        version=control["version"],
        arch=control["arch"],
        filename=f"{stem}.deb",
        sha256=artifact.sha256,
        size=artifact.size,
        url=source if is_url(source) else None,
        source=source,
    )


def vet_deb(deb: Deb, pin: DebLock, device: DeviceClass) -> None:
    arch = _DEB_ARCH.get(device.arch, device.arch)
    if pin.arch not in ("all", arch):
        message = f"{pin.filename} is for {pin.arch}, and the device is {arch}."
        raise Failure(Finding("deb-platform-mismatch", message, f"Use the {arch} build."))
    tegra = "-local-tegra-repo-" in pin.name
    if not tegra and "-local-repo-" not in pin.name:
        return
    if not deb.install:
        message = f"{pin.filename} is only a repository, and installs no library by itself."
        raise Failure(Finding("bad-role", message, "List its packages under `install`."))
    # Both flavours are arm64, so dpkg takes either. JetPack 7 uses the server's, on Orin too.
    if device.l4t and tegra != (version_tuple(device.l4t) < (38,)):
        wanted = "local-repo (sbsa)" if tegra else "local-tegra-repo"
        message = f"{pin.filename} is the wrong flavour for JetPack {device.jetpack}."
        raise Failure(Finding("deb-platform-mismatch", message, f"Use the {wanted} installer."))
