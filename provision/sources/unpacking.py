"""Unpack a source archive, within limits and within its folder."""

import gzip
import os
import shutil
import stat
import tarfile
import time
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from lzma import LZMAError
from pathlib import Path, PurePosixPath
from typing import IO

from provision.findings import BadInput, Finding
from provision.sources.tree import bad_source, require_within_limits
from provision.store.store import CHUNK

# Source shrinks to about a fifth. Each file counts as at least the block that it takes.
MAX_RATIO, _RATIO_FROM, _BLOCK = 100, 256 << 20, 4096
_MAX_HEADER = 1 << 16
_EXTENSIONS = (b"x", b"X", b"g", tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK)


@dataclass(frozen=True)
class _Member:
    name: str
    size: int = 0
    mode: int = 0
    content: IO[bytes] | None = None
    link: str | None = None


class BoundedTarInfo(tarfile.TarInfo):
    """tarfile reads a long name or a pax header into memory, whatever size it claims."""

    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        # Its source names this method as the one for subclasses to override.
        if self.size < 0 or (self.type in _EXTENSIONS and self.size > _MAX_HEADER):
            raise tarfile.ReadError("a header is too large")
        return super()._proc_member(archive)  # type: ignore[misc, no-any-return]


def _members(path: Path, shown: str) -> Iterator[_Member]:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as zipped:
            for item in zipped.infolist():
                # zipfile would inflate these without limit, whatever size they state.
                if item.compress_type in (zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
                    message = f"{shown} is a zip file packed with bzip2 or LZMA."
                    raise bad_source(message, "Pack it as a plain zip file, or as a tar.gz.")
                mode = item.external_attr >> 16
                if item.is_dir():
                    yield _Member(item.filename)
                elif stat.S_ISLNK(mode):
                    yield _Member(item.filename, link=os.fsdecode(zipped.open(item).read(4096)))
                else:
                    yield _Member(item.filename, item.file_size, mode, zipped.open(item))
        return
    sizes: dict[str, int] = {}
    with tarfile.open(path, tarinfo=BoundedTarInfo) as archive:
        for info in archive:
            if info.issym():
                yield _Member(info.name, link=info.linkname)
            elif info.isdir():
                yield _Member(info.name)
            elif info.isfile() or info.islnk():
                content = archive.extractfile(info)
                # A hard link states no size, and becomes a copy.
                size = sizes.get(os.path.normpath(info.linkname), 0) if info.islnk() else info.size
                sizes[os.path.normpath(info.name)] = size
                yield _Member(info.name, size, info.mode, content)
            else:
                yield _Member("", info.size)  # a device or the like, which only counts


def unpack(path: Path, shown: str, into: Path) -> Path:
    """Returns the top of the tree."""
    try:
        _unpack(path, shown, into.resolve())
    except (
        *(tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, LZMAError),
        *(EOFError, KeyError, RuntimeError, FileExistsError, NotADirectoryError, IsADirectoryError),
    ):
        raise bad_source(
            f"{shown} is not a whole tar or zip archive.",
            "Fetch it again, and check that it is not an error page saved under that name.",
        ) from None
    top = [path for path in into.iterdir() if path.name != "__MACOSX"]
    return top[0] if len(top) == 1 and top[0].is_dir() else into


def _unpack(path: Path, shown: str, into: Path) -> None:
    size, most = 0, max(_RATIO_FROM, MAX_RATIO * path.stat().st_size)
    for count, member in enumerate(_members(path, shown)):
        size += member.size
        if size + count * _BLOCK > most:
            message = f"{shown} unpacks to over {MAX_RATIO} times its size."
            raise BadInput(Finding("too-large", message, "Check the source."))
        require_within_limits(shown, count, size, len(PurePosixPath(member.name).parts))
        target = into / member.name
        ends = [target, target.parent / (member.link or target.name)]
        if not all(Path(os.path.realpath(end)).is_relative_to(into) for end in ends):
            raise bad_source(f"{shown} holds {member.name}, which leads out of its folder.")
        (target.parent if member.content or member.link else target).mkdir(0o755, True, True)
        if member.link:
            with suppress(FileExistsError):
                target.symlink_to(member.link)
        elif member.content:
            with target.open("wb") as file:
                shutil.copyfileobj(member.content, file, CHUNK)
            target.chmod(0o755 if member.mode & stat.S_IXUSR else 0o644)
        time.sleep(0)
