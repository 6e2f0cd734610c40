"""The keys `packages`, `requirements` and `project`: each file goes to the reader of its kind."""

import os
import re
from pathlib import Path

from provision.project.asked import Asked
from provision.project.problems import Problems, bad_role
from provision.project.requirements import KINDS, Requirements
from provision.project.tables import VenvTable

_PYLOCK = re.compile(r"pylock(\.[^.]+)?\.toml")
_OTHER_TOOLS = re.compile(
    r"setup\.(py|cfg)|Pipfile(\.lock)?|(poetry|pdm|pixi)\.lock|.*\.(ya?ml|toml)"
)


def add_table(asked: Asked, table: VenvTable, where: str, root: Path, problems: Problems) -> None:
    reader = Requirements(root, problems, asked)
    for line in table.packages:
        reader.add(line, f"{where}.packages")
    for name in table.requirements:
        with problems.gathering():
            _add_file(reader, name, where)
    if table.project:
        from provision.project import python_projects  # late: slow to load, and many have none

        with problems.gathering():
            python_projects.add_project(asked, table.project, where, root)


def _add_file(reader: Requirements, name: str, where: str) -> None:
    asked, root = reader.asked, reader.root
    base = os.path.basename(name)
    # As a failed `pip freeze >` leaves it. The live venv would be emptied.
    if os.path.isfile(root / name) and not (root / name).stat().st_size:
        raise bad_role(f"{where}: {name} is empty", "Restore it, or drop the key.")
    if _PYLOCK.fullmatch(base) or base in ("pyproject.toml", "uv.lock"):
        from provision.project import python_projects  # late, as above

        if _PYLOCK.fullmatch(base):
            python_projects.add_pylock(asked, root, name)
        else:
            python_projects.add_dependencies(asked, root, name, where)
    elif _OTHER_TOOLS.fullmatch(base) or os.path.isdir(root / name):
        raise bad_role(f"{where}: {name} is not a requirements file", KINDS)
    else:
        reader.add_file(name)
