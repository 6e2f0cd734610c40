"""Open a wheel, refuse what is not one, and read its dist-info."""

import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from email.message import Message
from email.parser import HeaderParser
from pathlib import Path
from typing import Any, BinaryIO

from packaging.utils import canonicalize_name
from packaging.version import Version
from zlib_ng import zlib_ng

from provision.findings import BadInput, Finding
from provision.wheels.info import WheelMetadata

MAX_MEMBERS = 250_000  # torch has 12,000
MAX_UNPACKED = 64 * 10**9
MAX_METADATA = 16 * 10**6
# Libraries shrink to about a third. Only a wheel that also unpacks to gigabytes is refused.
MAX_RATIO, _RATIO_FROM = 100, 10**9
_FETCH_AGAIN = "Download, copy or build the wheel again."
# What zipfile and its decompressors raise on damaged input. RuntimeError means encrypted.
_DAMAGE: tuple[Any, ...] = (
    *(zipfile.BadZipFile, zlib.error, zlib_ng.error, struct.error),
    *(EOFError, ValueError, OverflowError, RuntimeError, OSError),
)


def bad_wheel(filename: str, reason: str, fix: str = _FETCH_AGAIN) -> BadInput:
    return BadInput(Finding("bad-wheel", f"{filename} is not a usable wheel: {reason}.", fix))


@contextmanager
def open_wheel(path: Path, filename: str) -> Iterator[tuple[BinaryIO, zipfile.ZipFile]]:
    """The file and its archive. Damage that the caller meets becomes BadInput too."""
    if not path.is_file():
        reason = "it is not a file" if path.exists() else "there is no such file"
        raise bad_wheel(str(path), reason, "Give the path of a .whl file.")
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                file.seek(0)
                raise bad_wheel(filename, _what_instead(file.read(1024)))
            with zipfile.ZipFile(file) as archive:
                _check_members(archive.infolist(), path.stat().st_size)
                yield file, archive
    except PermissionError as error:
        raise bad_wheel(filename, "you may not read it", "Change its permissions.") from error
    except _DAMAGE as error:
        raise bad_wheel(filename, str(error) or "its data ends early") from error


def _what_instead(start: bytes) -> str:
    if not start:
        return "it is empty"
    if start.startswith(b"PK"):
        return "it is truncated (the zip directory at its end is missing)"
    if re.search(rb"<(!doctype|html|head|body|\?xml)", start, re.IGNORECASE):
        return "it is an HTML or XML page, probably a server's error or login page"
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, and `git lfs pull` has not been run"
    return "it is not a zip archive"


def _check_members(entries: list[zipfile.ZipInfo], packed: int) -> None:
    if len(entries) > MAX_MEMBERS:
        raise ValueError(f"it has {len(entries):,} files, and the limit is {MAX_MEMBERS:,}")
    unpacked = sum(entry.file_size for entry in entries)
    if unpacked > MAX_UNPACKED:
        raise ValueError(f"it unpacks to {unpacked:,} bytes, and the limit is {MAX_UNPACKED:,}")
    if unpacked > max(_RATIO_FROM, packed * MAX_RATIO):
        raise ValueError(f"it unpacks to {unpacked:,} bytes, over {MAX_RATIO} times its size")
    # Members that share their data would be inflated many times over.
    if sum(entry.compress_size for entry in entries) > packed:
        raise ValueError("its files are larger than the archive itself")
    for entry in entries:
        # zipfile would also inflate these without limit, whatever size they state.
        if entry.compress_type in (zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
            raise ValueError("it is packed with bzip2 or LZMA, which uv does not install")
        name = entry.filename.replace("\\", "/")
        if not name or re.match(r"/|[A-Za-z]:/", name) or ".." in name.split("/"):
            raise ValueError(f"its member {entry.filename!r} would land outside the environment")


def read_metadata(archive: zipfile.ZipFile) -> WheelMetadata:
    """Call it within open_wheel, which words its errors."""
    tops = {name.partition("/")[0] for name in archive.namelist() if "/" in name}
    folders = sorted(top for top in tops if top.endswith(".dist-info"))
    if len(folders) != 1:
        raise ValueError(f"it has {len(folders) or 'no'} .dist-info folders, and needs one")
    metadata, wheel = (_headers(archive, f"{folders[0]}/{name}") for name in ("METADATA", "WHEEL"))
    if f"{folders[0]}/RECORD" not in archive.namelist():
        raise ValueError(f"it has no {folders[0]}/RECORD")
    name, version = (metadata.get(key, "").strip() for key in ("Name", "Version"))
    if not (name and version):
        raise ValueError("its METADATA lacks a name or a version")
    Version(version)
    return WheelMetadata(
        name=canonicalize_name(name, validate=True),
        version=version,
        tags=[tag.strip() for tag in wheel.get_all("Tag", [])],
        requires_dist=tuple(" ".join(r.split()) for r in metadata.get_all("Requires-Dist", [])),
        requires_python=metadata.get("Requires-Python"),
    )


def _headers(archive: zipfile.ZipFile, name: str) -> Message:
    try:
        entry = archive.getinfo(name)
    except KeyError:
        raise ValueError(f"it has no {name}") from None
    if entry.file_size > MAX_METADATA:
        raise ValueError(f"its {name} is over the limit of {MAX_METADATA:,} bytes")
    with archive.open(entry) as stream:
        return HeaderParser().parsestr(stream.read(MAX_METADATA).decode("utf-8-sig", "replace"))
