"""Run as a script by a Python of the device's version: compile a wheel's sources into a zip.

Its members are named by the magic number and the source's hash, and hold marshalled code. Compiling
runs none of that code.
"""

import gc
import hashlib
import marshal
import sys
import zipfile
from importlib.util import MAGIC_NUMBER

# Devices wait for this, so the quickest level. Python 3.6 has only the usual one.
_QUICKLY = (1,) if sys.version_info >= (3, 7) else ()


def main(wheel: str, target: str, *names: str) -> None:
    pack = zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED)
    with zipfile.ZipFile(wheel) as archive, pack:
        sources = {archive.read(name): name for name in names}
        for source, name in sources.items():
            try:
                code = marshal.dumps(compile(source, name, "exec", dont_inherit=True))
            except (SyntaxError, ValueError):
                continue
            member = zipfile.ZipInfo(f"{MAGIC_NUMBER.hex()}/{hashlib.sha256(source).hexdigest()}")
            pack.writestr(member, code, zipfile.ZIP_DEFLATED, *_QUICKLY)


if __name__ == "__main__":
    gc.disable()
    main(*sys.argv[1:], *sys.stdin.buffer.read().decode().splitlines())
