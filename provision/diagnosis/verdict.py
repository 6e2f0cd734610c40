"""From the signs seen in a log to findings: root causes first, their consequences left out."""

import io
import re
from dataclasses import dataclass, replace
from typing import IO, TYPE_CHECKING

from provision.diagnosis.catalogue import UNKNOWN, Cause, Level, catalogue
from provision.findings import Finding
from provision.platforms import DeviceClass

if TYPE_CHECKING:
    from provision.diagnosis.scan import Evidence, Hit

# Errors of a program's own code or input, to which no warning about the environment leads.
_OWN_ERROR = re.compile(
    r"\b(FileNotFound|Key|Index|Name|UnboundLocal|Syntax|ZeroDivision|Permission|IsADirectory"
    r"|JSONDecode|Unpickling|ConnectionRefused|Serial)(Error|Exception)\b(?!.*(?i:cuda|nvcc|\.so))"
)


@dataclass(frozen=True)
class _Seen:
    cause: Cause
    level: Level
    hit: "Hit"


def explain(stream: IO[bytes], device: DeviceClass | None = None) -> list[Finding]:
    """The causes that a log shows, root cause first; none for a healthy log."""
    return [_finding(seen, device) for seen in _roots(_read(stream), failed=False)]


def explain_failure(what: str, text: str, device: DeviceClass | None = None) -> list[Finding]:
    """Why `what` failed, given its output: errors only, and at least one."""
    evidence = _read(io.BytesIO(text.encode("utf-8", "ignore")))
    roots = [seen for seen in _roots(evidence, failed=True) if seen.level != Level.WARNING]
    if not roots:
        said = (
            f". Its last line: {evidence.last_line}" if evidence.last_line else ", with no output."
        )
        return [finding_for(UNKNOWN, f"{what} failed{said}", device)]
    findings = (_finding(seen, device, what) for seen in roots)
    return [replace(found, message=f"{what} failed. {found.message}") for found in findings]


def finding_for(
    cause: str, message: str, device: DeviceClass | None = None, **details: object
) -> Finding:
    """A cause that the caller has established. Details not given are read from the message."""
    known = catalogue().get(cause) or catalogue()[UNKNOWN]
    return Finding(cause, message, known.advice([message], device, **details))


def _read(stream: IO[bytes]) -> "Evidence":
    from provision.diagnosis.scan import scan  # late: slow to load, and most runs read no log

    return scan(stream, [sign for cause in catalogue().values() for sign in cause.signs])


def _roots(evidence: "Evidence", failed: bool) -> list[_Seen]:
    seen = [found for cause in catalogue().values() if (found := _best(cause, evidence))]
    if any(map(_stopped_by_itself, seen)):
        seen = [_outlived(found) for found in seen]
    fatal = {found.cause.id for found in seen if found.level == Level.FATAL}
    failed = failed or any(found.level == Level.COMPLAINT for found in seen)
    seen = [found for found in seen if _stands(found, fatal, failed)]
    errors = [found.cause for found in seen if found.level != Level.WARNING]
    if not errors:
        return []
    consequences = {name for cause in errors for name in cause.explains}
    known = {found.level for found in seen if found.cause.id != UNKNOWN}
    if known & {Level.FATAL, Level.SUSPECT} or (Level.DEGRADED in known and not fatal):
        consequences.add(UNKNOWN)
    roots = [found for found in seen if found.cause.id not in consequences]
    if any(found.level <= Level.SUSPECT for found in roots):
        roots = [_passed(found) for found in roots]
    return sorted(roots, key=lambda found: (found.level, found.hit.position))


def _stopped_by_itself(seen: _Seen) -> bool:
    """Whether this failure needs no earlier warning to explain it."""
    named = seen.cause.id != UNKNOWN or _OWN_ERROR.search(seen.hit.quote)
    return bool(named) and seen.level == Level.FATAL and not seen.hit.warned


def _outlived(seen: _Seen) -> _Seen:
    warned = seen.hit.warned and seen.level == Level.FATAL and seen.cause.id != UNKNOWN
    return replace(seen, level=Level.DEGRADED) if warned else seen


def _passed(seen: _Seen) -> _Seen:
    """What the program went on from is not what stopped it."""
    return replace(seen, level=Level.WARNING) if seen.level == Level.DEGRADED else seen


def _best(cause: Cause, evidence: "Evidence") -> _Seen | None:
    signs = [sign for sign in cause.signs if sign in evidence.hits]
    if not signs:
        return None
    sign = min(signs, key=lambda sign: (sign.level, evidence.hits[sign].warned))
    return _Seen(cause, sign.level, evidence.hits[sign])


def _stands(seen: _Seen, fatal: set[str], failed: bool) -> bool:
    if seen.level != Level.SUSPECT:
        return True
    return (failed or bool(fatal)) and fatal <= seen.cause.explains | {UNKNOWN}


def _finding(seen: _Seen, device: DeviceClass | None, what: str = "") -> Finding:
    return Finding(
        seen.cause.id,
        f"{seen.cause.summary}: {seen.hit.quote}",
        seen.cause.advice([seen.hit.quote, seen.hit.nearby, what], device),
        "warning" if seen.level == Level.WARNING else "error",
    )
