"""Made-up file trees."""

from pathlib import Path

from nbenv._base.system import System


class Link(str):
    """In a table of files: a symbolic link to this."""


class TreeSystem(System):
    """A System over a folder, for the parts of a machine that a sandbox cannot replace."""

    def __init__(self, root, environ, platform="linux", cores=8, allowed=None, machine="x86_64"):
        super().__init__(root=str(root), environ=environ, platform=platform)
        self._cores, self._allowed, self._machine = cores, allowed or cores, machine

    def cpu_count(self):
        return self._cores

    def affinity(self):
        return set(range(self._allowed))

    def machine(self):
        return self._machine


def write_files(root, files):
    """None makes a folder. Text that starts with #! makes a program."""
    for name, content in files.items():
        path = Path(root, name.lstrip("/"))
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            path.mkdir(exist_ok=True)
        elif isinstance(content, Link):
            path.symlink_to(content)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
            path.chmod(0o755 if content[:2] == "#!" else 0o644)
