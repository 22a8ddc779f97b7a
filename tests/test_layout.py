"""Which way imports point, and what every command can do."""

import ast
from pathlib import Path

import pytest

from queueproxy import __version__

ROOT = Path(__file__).parent.parent


def imports(folder):
    names = set()
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return names


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("queueproxy", ("activator", "aiohttp", "pydantic")),
        ("activator/kube", ("activator.local",)),
        ("activator/local", ("activator.kube",)),
    ],
)
def test_imports_point_one_way(folder, forbidden):
    found = imports(folder)
    assert found
    assert not [name for name in found if name.startswith(forbidden)]


@pytest.mark.parametrize("command", ["queueproxy", "activator"])
async def test_version(programs, command):
    program = await programs.run(command, "--version")
    assert await program.exit_code() == 0
    assert program.output == [f"{command} {__version__}"]


@pytest.mark.parametrize(
    "command",
    ["queueproxy", "activator"]
    + [f"activator {n}" for n in ("serve", "check", "status", "static", "kubernetes", "webhook")],
)
async def test_help(programs, command):
    program = await programs.run(*command.split(), "--help")
    assert await program.exit_code() == 0
    assert program.output[0].startswith(f"usage: {command} ")
