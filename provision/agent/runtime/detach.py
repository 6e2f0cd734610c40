"""Run a function in a process of its own, which outlives the session and its locks."""

import importlib
import pwd
import subprocess
import sys
from typing import Callable, List

from provision.agent.protocol import wire
from provision.agent.runtime import own_copy
from provision.agent.runtime.base import Context


def detach(ctx: Context, function: Callable[[Context, str], None], argument: str) -> None:
    job = [function.__module__, function.__name__, argument]
    job += [ctx.user.pw_name, ctx.state_dir, ctx.python]
    child = subprocess.Popen(
        [sys.executable, "-I", "-B", "-c", wire.STAGE_ONE],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    assert child.stdin
    with child.stdin:
        child.stdin.write(wire.greeting("", "runtime.detach.main", job))  # no cache has that digest
        child.stdin.write(wire.framed(own_copy.archive()))


def main(job: List[str]) -> None:
    module, function, argument, user, state_dir, python = job
    ctx = Context(pwd.getpwnam(user), state_dir, python, say=lambda text: None)
    getattr(importlib.import_module(module), function)(ctx, argument)
