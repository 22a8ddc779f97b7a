"""What each container runs, and where.

Images are never run, so a container that has only an image takes the command from the command line.
That command can serve one container; handing it to several would be a guess.
"""

import os
from collections.abc import Sequence
from pathlib import Path

from activator.local.manifest import schema
from activator.local.manifest.report import Place, Report, brief


class Commands:
    def __init__(self, given: Sequence[str], report: Report) -> None:
        self._given = tuple(given)
        self._report = report
        self._takers: list[Place] = []

    def command(self, container: schema.Container, place: Place) -> tuple[str, ...]:
        """Empty if there is none to be had."""
        if container.command:
            if not container.command[0]:
                self._report.fault(place.at("command", 0), "is empty; name the program to run")
            return (*container.command, *container.args)
        self._takers.append(place.at("command"))
        if self._given and container.args:
            self._report.note(place.at("args"), "are added to the command given after --")
        return (*self._given, *container.args) if self._given else ()

    def working_dir(self, container: schema.Container, place: Place) -> str:
        """A command runs where it was written: beside its manifest, or in the user's shell."""
        folder = place.file.parent if place.file.is_file() else Path()  # A pipe is in no folder.
        if container.working_dir:
            wanted = os.path.abspath(folder / container.working_dir)
            if os.path.isdir(wanted):
                return wanted
        default = os.path.abspath(folder if container.command else Path())
        if container.working_dir:
            remark = f"{brief(wanted)} is no folder on this machine; {default} is used instead"
            self._report.note(place.at("workingDir"), remark)
        return default

    def check_given(self, place: Place) -> None:
        """Once all containers are known, see that exactly one took the given command."""
        if self._given and not self._takers:
            problem = "every container has its own command, so the one after -- would never run"
            self._report.fault(place, f"{problem}; remove one of them")
        elif self._given and len(self._takers) > 1:
            problem = f"{len(self._takers)} containers have only an image, but the command after --"
            for taker in self._takers:
                self._report.fault(taker, f"{problem} can serve one; give the others a command")

    def missing(self) -> list[tuple[Place, str]]:
        """The containers that are left with nothing to run, each with what to do about it."""
        if self._given:
            return []
        problem = "images are not run here, so this container needs a command; add command: [...]"
        if len(self._takers) == 1:
            problem += ", or give one after --, as in: activator serve FILE -- python app.py"
        return [(taker, problem) for taker in self._takers]
