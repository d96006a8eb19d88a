import ast
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import nnjit
from nnjit.lazy import cached_property


def test_two_instances_compute_at_the_same_time_and_once():
    both_inside = Barrier(2, timeout=60)

    class Lazy:
        @cached_property
        def place(self):
            return both_inside.wait()

    instances = [Lazy(), Lazy()]
    with ThreadPoolExecutor(2) as pool:
        places = list(pool.map(lambda instance: instance.place, instances))
    assert sorted(places) == [0, 1]
    assert [instance.place for instance in instances] == places


def unguarded_imports(node, is_in_function=False):
    if isinstance(node, ast.With) and "importing" in ast.unparse(node.items[0]):
        return
    if is_in_function and (
        isinstance(node, ast.Import | ast.ImportFrom) or getattr(node, "attr", "") == "import_module"
    ):
        yield node.lineno
    for child in ast.iter_child_nodes(node):
        yield from unguarded_imports(child, is_in_function or isinstance(node, ast.FunctionDef))


def test_every_import_during_a_load_or_a_run_holds_off_fork():
    root = Path(nnjit.__file__).parent
    files = [
        path
        for path in root.rglob("*.py")
        if path.relative_to(root).parts[0] not in ("cli", "measure", "compat")
    ]
    found = [f"{path}:{line}" for path in files for line in unguarded_imports(ast.parse(path.read_bytes()))]
    assert not found, "\n".join(found)
