"""`provision apply`: the deploy in stages, with no device waiting for another in a stage."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from provision.commands.deploys import Deploys
from provision.commands.run import Run
from provision.findings import BadInput, Busy, Failure, Finding, Unreachable
from provision.fleet.attempts import Terms
from provision.fleet.building.choice import designated
from provision.fleet.diffs import diffs_of
from provision.fleet.planner import Planner
from provision.fleet.refusals import failed_before
from provision.fleet.remote import Remote
from provision.fleet.rollout import Member, Pace, Stages, roll_out, standing
from provision.fleet.soaking import soak
from provision.fleet.unproven import Unproven
from provision.report.result import DeviceResult
from provision.report.text import some


def preview(run: Run, diff: bool = False) -> None:
    def list_changes(remote: Remote) -> None:
        plan = Planner(remote, run.workspace).preview(ask_apt=True)
        remote.tally.changes = plan.actions()
        if diff:
            store, deep = run.workspace.store, run.workspace.options.deep
            remote.tally.diffs = tuple(diffs_of(remote.agent, plan, store, deep))

    run.complete(list_changes)


def apply(run: Run, canary: int | None, batch: int | None, soak: int | None = None) -> None:
    deploys = Deploys(run)
    has_canaries = canary or any(remote.spec.settings.canary for remote in run.remotes.values())
    if soak and run.remotes and not has_canaries:
        message = "--soak waits after the canaries, and there are none."
        raise BadInput(Finding("bad-usage", message, "Add --canary 1."))
    if has_canaries or batch:
        _Staged(run, deploys, soak).roll_out(Pace(canary, batch, run.workspace.options.force))
    else:
        run.each(lambda remote: list(deploys.steps(remote.spec.name)))


class _Staged:
    def __init__(self, run: Run, deploys: Deploys, soak: int | None) -> None:
        self._run, self._deploys, self._soak = run, deploys, soak
        self._unproven = Unproven(run.workspace, run.origin.rollout)

    def roll_out(self, pace: Pace) -> None:
        run = self._run
        members = self._members()
        present = {member.name for member in members}
        chosen = [name for name, remote in run.remotes.items() if remote.spec.settings.canary]
        absent = [
            name for name in dict.fromkeys([*self._unproven.names, *chosen]) if name not in present
        ]
        stopped_by = roll_out(members, absent, pace, Stages(self._deploy, self._check_again))
        if not stopped_by:
            self._unproven.discard(list(self._unproven.names))
            return
        for member in members:
            self._leave_out(member, stopped_by)
        if not run.report().exit_code:
            names = ", ".join(stopped_by)
            message = f"The roll-out is blocked: it has failed or was rolled back on {names}."
            fix = "Change the code or the roles, or run provision apply --force."
            run.findings.append(Finding("failed-before", message, fix))

    def _planner(self, remote: Remote) -> Planner:
        return self._deploys.systems[remote.spec.name].planner

    def _members(self) -> list[Member]:
        """A device that cannot be looked at has its status already, and is in no stage."""
        remotes = self._run.remotes
        builders = designated({name: one.spec.settings.builder for name, one in remotes.items()})
        found: dict[str, Member] = {}

        def look(remote: Remote) -> None:
            found[remote.spec.name] = _member(self._planner(remote), builders)

        self._run.each(look)
        return [found[name] for name in remotes if name in found]

    def _deploy(self, names: Sequence[str], are_canaries: bool) -> list[DeviceResult]:
        soaks = are_canaries and bool(self._soak)
        if are_canaries:
            self._run.display.announce(f"Canaries first: {some(names, 10)}")
        self._unproven.add(names)
        self._run.each(
            lambda remote: list(self._deploys.steps(remote.spec.name, True, soaks)), names
        )
        tallies = [self._run.tallies[name] for name in names]
        self._unproven.discard(
            t.name for t in tallies if t.status == "busy" or (t.finished and not soaks)
        )
        return [tally.result() for tally in tallies]

    def _check_again(self, names: Sequence[str]) -> list[DeviceResult]:
        if seconds := self._soak:
            terms = Terms(self._run.origin, staged=True)
            self._run.each(lambda remote: soak(self._planner(remote), seconds, terms), names)
            self._unproven.discard(name for name in names if self._run.tallies[name].finished)
        return [self._run.tallies[name].result() for name in names]

    def _leave_out(self, member: Member, stopped_by: Sequence[str]) -> None:
        tally = self._run.tallies[member.name]
        # A builder may have failed before its own stage, and must say so.
        if tally.status or tally.finished:
            return
        if member.standing == "failed":
            tally.fail(Failure(failed_before("This roll-out")))
            return
        tally.status = "skipped"
        message = f"Not deployed, since the roll-out stopped at {', '.join(stopped_by)}."
        tally.warn("stage-skipped", message, "Mend that and run again.")


def _member(planner: Planner, builders: Collection[str]) -> Member:
    spec = planner.remote.spec
    kind = (planner.remote.device.id, frozenset(spec.roles))
    member = Member(spec.name, kind, builds=spec.name in builders, chosen=spec.settings.canary)
    try:
        plan = planner.look()
    except (Unreachable, Busy):
        raise
    except Failure:
        return member  # it is refused again, in its own stage
    venvs, held = plan.found["venvs"], plan.found["release"]["held"]
    behind = [path for path, found in plan.venvs.items() if found["cause"] == "behind-lock"]
    return replace(
        member,
        has_changes=plan.has_work,
        standing=standing(plan.attempt, plan.has_failed),
        holds=frozenset(["release"] if held else (path for path in venvs if venvs[path]["held"])),
        moves=frozenset(["release", *behind] if plan.is_new_release else []),
    )
