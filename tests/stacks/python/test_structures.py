"""What hrrd knows of CPython's structures, against each interpreter's own word."""

import json
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hrrd.discovery.script import script_of
from hrrd.stacks.python.layout import DEBUG_OFFSETS_BYTES, UnsupportedPythonError, layout_of
from hrrd.stacks.python.line_table import line_ranges
from hrrd.stacks.python.read_ahead import NAME_LOADS
from tests.stacks.python.interpreters import config, each_version, python
from tests.support import require, require_program

RUNTIME = f"""
import ctypes, sys
print(sys.hexversion, bytes((ctypes.c_char * {DEBUG_OFFSETS_BYTES}).in_dll(ctypes.pythonapi, "_PyRuntime")).hex())
"""
LINES = """
import argparse, asyncio.tasks, json, typing
def within(code):
    yield code.co_linetable.hex(), code.co_firstlineno, list(code.co_lines())
    for constant in code.co_consts:
        if isinstance(constant, type(code)):
            yield from within(constant)
sources = [open(module.__file__, encoding="utf-8").read() for module in (argparse, asyncio.tasks, typing)]
sources.append("for x in y:" + "\\n" * 5000 + " f(x)")
print(json.dumps([row for source in sources for row in within(compile(source, "", "exec"))]))
"""


@each_version
def test_every_offset_is_that_of_the_headers(version, tmp_path):
    include = Path(config(version, "INCLUDEPY"))
    require((include / "Python.h").exists(), f"needs the headers of Python {version}")
    folders = [f"-I{folder}" for folder in (include, include / "internal", include / "internal/mimalloc")]
    source, program = Path(__file__).with_name("offsets.c"), tmp_path / "offsets"
    subprocess.run([require_program("cc"), "-w", *folders, source, "-o", program], check=True)
    true = {name: int(at) for name, at in map(str.split, subprocess.check_output(program, text=True).splitlines())}
    hex_version, runtime = subprocess.check_output([python(version), "-c", RUNTIME], text=True).split()
    found = layout_of(int(hex_version), bytes.fromhex(runtime))
    layout = {name: getattr(found, name) for name in dir(found) if not name.startswith("_")}
    assert (layout.pop("minor"), layout.pop("is_free_threaded")) == (int(version[2:4]), version.endswith("t"))
    ours = {name: at for name, at in layout.items() if at is not None}
    assert ours == {name: true.get(name) for name in ours}


@pytest.mark.parametrize(
    ("version", "runtime", "why"),
    [
        (0, b"", "of no known version"),
        (0x031000F0, b"", "Python 3.16"),
        (0x030E00B2, b"", "alpha or beta"),
        (0x030D00F0, bytes(DEBUG_OFFSETS_BYTES), "does not publish"),
        (0x030D00F0, b"xdebugpy".ljust(DEBUG_OFFSETS_BYTES, b"\x7f"), "make no sense"),
    ],
)
def test_an_interpreter_that_cannot_be_read_is_refused_with_the_cause(version, runtime, why):
    with pytest.raises(UnsupportedPythonError, match=why):
        layout_of(version, runtime)


@pytest.mark.parametrize("version", ["3.11", "3.12", "3.13", "3.14", "3.15"])
def test_the_instructions_that_load_a_name_are_pythons(version):
    names = json.loads(
        subprocess.check_output([python(version), "-c", "import json,dis;print(json.dumps(dis.opname))"])
    )
    expected = {"LOAD_NAME", "LOAD_GLOBAL", "LOAD_ATTR"} | ({"LOAD_METHOD"} if version == "3.11" else set())
    assert {names[opcode] for opcode in NAME_LOADS[int(version[2:])]} == expected


@each_version
def test_every_instruction_has_the_line_that_python_gives(version):
    codes = json.loads(subprocess.check_output([python(version), "-c", LINES]))
    assert len(codes) > 300
    for table, first_line, ranges in codes:
        ends, lines = line_ranges(bytes.fromhex(table), first_line, int(version[2:4]))
        ours = [line for start, end, line in zip([0, *ends], ends, lines, strict=False) for _ in range(start, end)]
        assert ours == [line or 0 for start, end, line in ranges for _ in range(start, end)]


@given(st.binary(max_size=200), st.integers(-(2**31), 2**31 - 1), st.sampled_from([10, 12]))
def test_any_bytes_give_ranges_in_order(table, first_line, minor):
    ends, lines = line_ranges(table, first_line, minor)
    assert len(ends) == len(lines) and list(ends) == sorted(set(ends))


@pytest.mark.parametrize(
    ("command", "script"),
    [
        ("/venv/bin/python3.12 -u /home/me/train.py --token secret", "train.py"),
        ("python -X dev -Wignore -um torch.distributed.run secret.py", "-m torch.distributed.run"),
        ("python -mpip install", "-m pip"),
        ("python -Ic print(secret)", "-c"),
        ("python --check-hash-based-pycs never -- app/", "app"),
        ("python - secret", None),
        ("python -W", None),
        ("sh train.py", None),
    ],
)
def test_the_script_is_told_without_its_arguments(command, script):
    assert script_of(command.replace(" ", "\0").encode() + b"\0") == script
