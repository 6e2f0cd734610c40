"""docs/tutorial.md, followed on the lab. Each block of the page means something:

sh           commands, which must succeed unless they end in "# fails"
text         lines that those commands print, in this order; "..." stands for anything
diff         an edit of the file that was named last
any other    the whole of that file
"""

import re
import shlex
from pathlib import Path

import pytest

from provision.lab import podman

ROOT = Path(__file__).parents[3]
PAGE = (ROOT / "docs/tutorial.md").read_text()
# The notes for real Jetsons are quotations, so their blocks are not among these.
INSTALL, *STEPS = re.findall(r"(?:`(\S+)`:\n\n)?^```(\w+)\n((?s:.*?))^```$", PAGE, re.M)
VARYING = {
    r"\b[0-9a-f]{12}\b": "RELEASE",
    r"\d{4}-\d\d-\d\d \d\d:\d\d": "TIME",
    r"\S+@\S+": "SOMEONE",
    r"(?<=numpy )[\d.]+": "VERSION",
    r"[ \t]+": " ",
}


def steady(text):
    for pattern, name in VARYING.items():
        text = re.sub(pattern, name, text)
    return text


def assert_shown(shown, printed):
    lines = iter(steady(printed).splitlines())
    for line in filter(str.strip, shown.splitlines()):
        pattern = ".*".join(re.escape(part.strip()) for part in steady(line).split("..."))
        assert line.strip() == "..." or any(re.fullmatch(pattern, one.strip()) for one in lines), (
            f"docs/tutorial.md shows\n{line}\nbut the output is\n{printed}"
        )


def edit(path, diff):
    old, new = (
        "".join(line[1:] for line in diff.splitlines(keepends=True) if line[0] != other)
        for other in "+-"
    )
    text = path.read_text()
    assert text.count(old) == 1, f"{path} does not have, once:\n{old}"
    path.write_text(text.replace(old, new))


def type_in(project, line, home):
    words = shlex.split(line.replace("~/", f"{home}/"), comments=True)
    if words[0] == "cd":
        project.root = Path(words[1])
        return ""
    done = project.run(*words, expect=1 if line.endswith("# fails") else 0)
    print(f"$ {line}\n{done.err}{done.out}")
    return done.err + done.out


@pytest.mark.lab
def test_the_tutorial_does_what_it_says(project, tmp_path):
    printed = ""
    try:
        for name, kind, text in STEPS:
            if kind == "sh":
                printed = "".join(type_in(project, line, tmp_path) for line in text.splitlines())
            elif kind == "text":
                assert_shown(text, printed)
            elif kind == "diff":
                edit(project.root / name, text)
            else:
                project.write(name, text)
    finally:
        left = podman.owned_by(str(project.root / ".lab"))
        podman.remove(*left)
    assert not left


def test_it_installs_what_the_lab_needs(project):
    needed = project.run("bash", "-c", f". {ROOT}/scripts/lib.sh; echo ${{LAB_PACKAGES[@]}}").out
    update, apt, pip = INSTALL[2].replace("\\\n", "").splitlines()
    assert update == "sudo apt-get update"
    assert apt.split() == ["sudo", "apt-get", "install", *needed.split(), "bubblewrap"]
    assert pip in (ROOT / "README.md").read_text()


def test_the_command_for_real_jetsons_has_real_options(project):
    (line,) = re.findall(r"^> provision (.*)", PAGE, re.M)
    command, *words = line.split()
    usage = project.run("provision", command, "--help", expect=0).out
    assert {word for word in words if word.startswith("-")} <= set(usage.split())
