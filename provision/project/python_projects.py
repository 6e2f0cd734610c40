"""What a Python project asks for, by its pyproject.toml or by its own lock."""

import os
import re
from pathlib import Path

from provision.project import pylock, pyproject, pyproject_walk, uv_lock
from provision.project.asked import Asked, SourceRef
from provision.project.problems import bad_role
from provision.project.pyproject import PyProject
from provision.project.reading import read_toml


def add_dependencies(asked: Asked, root: Path, name: str, where: str) -> None:
    """Those of a pyproject.toml or a uv.lock, without the project itself."""
    folder, base = os.path.split(name)
    project = PyProject.read(root, folder)
    pyproject_walk.add_rules(asked, project)
    if base == uv_lock.NAME:
        uv_lock.add_uv_lock(asked, project, ())
    elif project.is_static:
        pyproject_walk.add_dependencies(asked, project, ())
    else:
        message = f"{where}: {name} has no `dependencies` of its own under [project]"
        raise bad_role(message, f'Say project = "{project.folder}", and its build tells them.')


def add_pylock(asked: Asked, root: Path, name: str) -> None:
    data = read_toml(root / name, name, limit=pylock.MAX_BYTES)
    pylock.add_pylock(asked, data, name, os.path.dirname(name))


def add_project(asked: Asked, text: str, where: str, root: Path) -> None:
    listed = re.search(r"\[([\w\s,.-]*)\]$", text)
    folder = os.path.normpath(os.path.expanduser(text[: listed.start()] if listed else text))
    extras = tuple(sorted(re.findall(r"[\w.-]+", listed[1]))) if listed else ()
    own = SourceRef(folder, extras=extras, required=True)
    if not os.path.isfile(root / folder / pyproject.NAME):
        if not os.path.isfile(root / folder / "setup.py"):
            message = f"{where}.project: {folder} is not a folder with a {pyproject.NAME}"
            raise bad_role(message, "Correct the path, which starts at the project's folder.")
        asked.sources.append(own)
        return
    project = PyProject.read(root, folder)
    asked.sources += [own] if project.uv.package else []
    pyproject_walk.add_rules(asked, project)
    if (root / project.workspace().beside(uv_lock.NAME)).exists():
        uv_lock.add_uv_lock(asked, project, extras)
    elif (root / project.beside("pylock.toml")).exists():
        add_pylock(asked, root, project.beside("pylock.toml"))
    else:
        pyproject_walk.add_dependencies(asked, project, extras)
