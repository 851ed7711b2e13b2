"""The rules of docs/architecture.md that the import contracts cannot express."""

import ast
import dataclasses
import subprocess
import sys
from collections import Counter

from hrrd.capture.interfaces import CapturedProcess
from hrrd.capture.strategies.table import KINDS
from hrrd.config.capture import STRATEGIES
from tests.support import ROOT

NODES = {
    str(path.relative_to(ROOT / "hrrd")): list(ast.walk(ast.parse(path.read_text())))
    for path in (ROOT / "hrrd").rglob("*.py")
}


def nodes_of(kind):
    return [(path, node) for path, nodes in NODES.items() for node in nodes if isinstance(node, kind)]


def test_each_class_has_a_name_of_its_own_and_a_docstring():
    classes = [node for _, node in nodes_of(ast.ClassDef)]
    assert [name for name, count in Counter(node.name.lstrip("_") for node in classes).items() if count > 1] == []
    assert [node.name for node in classes if not ast.get_docstring(node)] == []


def test_only_the_process_table_changes_a_process():
    fields = {field.name for field in dataclasses.fields(CapturedProcess)}
    changers = {
        path
        for path, node in nodes_of(ast.Attribute)
        if isinstance(node.ctx, ast.Store)
        and node.attr in fields
        and ast.unparse(node.value).endswith(("process", "parent", "child"))
    }
    assert changers == {"capture/tasks/table.py"}


def test_nothing_asks_which_class_a_strategy_is():
    calls = [node for _, node in nodes_of(ast.Call) if ast.unparse(node.func) == "isinstance"]
    assert calls and [ast.unparse(call) for call in calls if "Strategy" in ast.unparse(call.args[1])] == []


def test_every_strategy_can_be_asked_for():
    assert set(STRATEGIES) == {"auto", *KINDS}


def test_the_recording_side_imports_no_numpy():
    modules = "hrrd.cli.serve, hrrd.cli.record, hrrd.daemon.main, hrrd.record.run, hrrd.stacks.worker.main"
    check = f"import sys, {modules}; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], cwd=ROOT, check=False).returncode == 0
