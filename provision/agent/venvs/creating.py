"""Make the empty venv of a new generation."""

import os
import re
import shlex
from typing import Dict

from provision.agent.protocol.venvs import WantedVenv
from provision.agent.runtime import disk
from provision.agent.runtime.base import Context
from provision.agent.runtime.process import must, run
from provision.agent.venvs import inventory, uv_cache

# Below Python 3.10, uv and pip ask distutils for a venv's folders unless told to ask sysconfig.
_USE_SYSCONFIG = (
    "import sysconfig; sysconfig._PIP_USE_SYSCONFIG = True; "
    "sysconfig._INSTALL_SCHEMES.setdefault('venv', sysconfig._INSTALL_SCHEMES['posix_prefix'])\n"
)


def create(ctx: Context, root: str, wanted: WantedVenv, uv: str, env: Dict[str, str]) -> None:
    what = f"Creating {wanted['path']}"
    options = ["--prompt", os.path.basename(wanted["path"]).lstrip("-") or "venv", root]
    options += ["--system-site-packages"] if wanted["system_site_packages"] else []
    is_recent = tuple(map(int, wanted["python"].split()[-1].split("."))) >= (3, 10)
    if is_recent or not run([ctx.python, "-I", "-S", "-c", "import distutils.dist"]).status:
        cached = {**env, **uv_cache.until_reboot(ctx)}
        must(what, [uv, "venv", "--no-project", "--python", ctx.python, *options], env=cached)
    else:
        # JetPack 5's basic image lacks python3-distutils, and apt may be out of reach.
        must(what, [ctx.python, "-I", "-m", "venv", "--without-pip", *options])
        path = os.path.join(inventory.site_packages(root), "_provision_sysconfig.pth")
        with open(path, "w", encoding="ascii") as file:
            file.write(_USE_SYSCONFIG)
    # From here on uv writes scripts that name no generation, and so can be shared.
    with open(os.path.join(root, "pyvenv.cfg"), "a", encoding="utf-8") as file:
        file.write("relocatable = true\n")
    _activate_through(wanted["path"], root)


def _activate_through(link: str, root: str) -> None:
    """A shell stays activated for weeks, so it follows the link and not the generation."""
    quoted = re.compile(rf"""(['"]?){re.escape(root)}\1(?![\w/])""")
    for name in ("activate", "activate.csh", "activate.fish"):
        path = os.path.join(root, "bin", name)
        text = disk.read_text(path)
        if text:
            with open(path, "w", encoding="utf-8") as file:
                file.write(quoted.sub(lambda _: shlex.quote(link), text))
