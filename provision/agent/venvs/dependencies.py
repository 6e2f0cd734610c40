"""The check that a generation's packages have what they require."""

import hashlib
import os
import re
from typing import List

from provision.agent.checks.runner import result
from provision.agent.host.login import as_user
from provision.agent.protocol.checks import Result
from provision.agent.runtime import disk
from provision.agent.runtime.base import Context
from provision.agent.runtime.process import run
from provision.agent.venvs import inventory, uv_cache
from provision.agent.venvs.generations import UV_ENV, Generation

# uv also objects to the inner tags of NVIDIA's wheels, which say sbsa and do no harm.
_CONFLICT = re.compile(r"(?m)^The package .*(?:requires|multiple|broken).*")


def check(ctx: Context, generation: Generation, remember: bool) -> Result:
    """The verdict follows from the metadata alone, so uv is asked only when that is new."""
    note = {"metadata": _metadata_hash(generation), "format": disk.FORMAT}
    if disk.load(generation.consistent, dict) == note:
        return result("dependencies", "passed", "")
    command = [generation.uv, "pip", "check", "--python", generation.python]
    with uv_cache.lent(ctx) as cache:
        ran = run(command, env={**UV_ENV, **cache}, **as_user(ctx))
    record = generation.record()
    waived = record["plan"].get("waived", []) if record else []
    conflicts = [line for line in _CONFLICT.findall(ran.output) if not _is_meant(line, waived)]
    if conflicts or not re.search(r"(?m)^Checked \d+ package", ran.output):
        detail = "; ".join(conflicts[:5]) or "uv could not read the venv"
        cause = "dependency-conflict" if conflicts else ""
        return result("dependencies", "failed", detail, output=ran.output[-4000:], cause=cause)
    if remember:
        disk.save(generation.consistent, note)
    return result("dependencies", "passed", "")


def _is_meant(conflict: str, waived: List[str]) -> bool:
    """The lock goes by the kernel of the device's class, and a device may have another."""
    asked = re.search(r"requires `(([\w.-]+)[^`]*)`", conflict)
    return bool(asked and (asked.group(2) in waived or "platform_release" in asked.group(1)))


def _metadata_hash(generation: Generation) -> str:
    hasher = hashlib.sha256()
    for info in sorted(inventory.distributions(generation.root)):
        text = disk.read_text(os.path.join(generation.root, info, "METADATA"))
        hasher.update(os.fsencode(info) + (text or "").encode())
    return hasher.hexdigest()
