"""Whether services come up healthy, and stay so.

systemd's word is not enough: it reports a start as good whatever the program then does, and a
service that dies every few seconds as active nearly all the time.
"""

import pwd
import time
from typing import List, Optional, Sequence

from provision.agent.checks.runner import native, result
from provision.agent.host.login import as_user, starting_environment
from provision.agent.protocol.checks import Result
from provision.agent.protocol.errors import Fault
from provision.agent.protocol.releases import Service
from provision.agent.releases import services
from provision.agent.runtime import systemd
from provision.agent.runtime.base import Context
from provision.agent.runtime.bounded import ending, run_with_excerpt

_POLL = 0.25
# Before it is healthy, a service may need a start or two, as while it waits for another.
_RESTARTS = 3
# For how long a service that is supposed to be healthy is asked again.
_PATIENCE = 5


class Unwell(Exception):
    def __init__(self, service: Service, cause: str, what: str, output: str = "") -> None:
        super().__init__(what)
        self.name, self.cause, self.output = service["name"], cause, output

    def result(self, more: str = "") -> Result:
        return result("service " + self.name, "failed", f"it {self}{more}", cause=self.cause)

    def fault(self, ctx: Context, cursor: Optional[str]) -> Fault:
        log = systemd.journal(ctx, services.unit_of(self.name), cursor) + self.output
        return Fault(cause=self.cause, message=f"Service {self.name} {self}", fix="", log=log)


def _ask_health(ctx: Context, service: Service, seconds: float) -> Optional[str]:
    """What is wrong, if anything."""
    if service["health"] is None:
        return None
    try:
        as_its_user = ctx._replace(user=pwd.getpwnam(service["user"]))
    except KeyError:
        return f"There is no user {service['user']}."
    own = {name: native(value) for name, value in service["environment"].items()}
    env = {**starting_environment(as_its_user), **own}
    command = ["/bin/sh", "-c", native(service["health"])]
    status, excerpt = run_with_excerpt(
        ctx, command, seconds, env=env, cwd="/", **as_user(as_its_user)
    )
    return None if status == 0 else f"{excerpt.text()}\n`health` {ending(status, round(seconds))}"


def await_health(ctx: Context, service: Service, seconds: float) -> str:
    """Ask for so many `seconds`. Returns the invocation that was healthy."""
    deadline, problem = time.monotonic() + seconds, None
    # One answer may always take this long, as when `health` imports torch.
    last_answer = time.monotonic() + service["health_timeout"]
    restarts = int(services.look(service["name"])["NRestarts"] or 0) + _RESTARTS
    while True:
        unit = services.look(service["name"])
        if unit["ActiveState"] in ("failed", "inactive") and unit["Job"] in ("", "0"):
            raise Unwell(service, "service-crashed", "is not running")
        if int(unit["NRestarts"] or 0) >= restarts:
            raise Unwell(service, "service-crashed", "ends again and again")
        if unit["ActiveState"] in ("active", "reloading"):
            problem = _ask_health(ctx, service, max(1, last_answer - time.monotonic()))
            if problem is None:
                return unit["InvocationID"]
        if time.monotonic() >= deadline:
            crashed = unit["SubState"] == "auto-restart"
            cause = "service-crashed" if crashed else "service-unhealthy"
            waited = service["health_timeout"] if time.monotonic() >= last_answer else seconds
            raise Unwell(service, cause, f"was not healthy within {waited:g} s", problem or "")
        time.sleep(_POLL)


def _require_same(service: Service, invocation: str, began: float) -> None:
    now = services.running(service["name"])
    if now["invocation"] != invocation or now["state"] not in ("active", "reloading"):
        what = f"ended {time.monotonic() - began:.0f} s into its trial"
        raise Unwell(service, "service-crashed", what)


def hold(ctx: Context, wanted: Sequence[Service], started: Sequence[str]) -> List[Result]:
    """All must be healthy, and those that were started must stay so for their time."""
    healthy = {s["name"]: await_health(ctx, s, s["health_timeout"]) for s in wanted}
    began = time.monotonic()
    waiting = [service for service in wanted if service["name"] in started]
    while waiting:
        time.sleep(_POLL)
        for service in list(waiting):
            done = time.monotonic() - began >= service["settle"]
            _require_same(service, healthy[service["name"]], began)
            if done:
                await_health(ctx, service, min(_PATIENCE, service["health_timeout"]))
                _require_same(service, healthy[service["name"]], began)
                waiting.remove(service)
    return [_passed(service, service["name"] in started) for service in wanted]


def check(ctx: Context, service: Service) -> Result:
    """For one that is supposed to be running."""
    try:
        await_health(ctx, service, min(_PATIENCE, service["health_timeout"]))
    except Unwell as unwell:
        log = unwell.fault(ctx, None)["log"]
        return unwell.result("".join("\n" + line for line in log.splitlines()[-5:]))
    return _passed(service, settled=False)


def _passed(service: Service, settled: bool) -> Result:
    detail = "healthy" if service["health"] else "running"
    detail += f", with no restart for {service['settle']:g} s" if settled else ""
    return result("service " + service["name"], "passed", detail)
