"""Imports follow the order of `LAYERS`, and the array core needs only the core libraries."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import gpu_sampling

ROOT = Path(gpu_sampling.__file__).parent
LAYERS = [
    ["cli"],
    ["web"],
    ["reports", "sheets", "simulation"],
    ["job"],
    ["query_strategies"],
    ["evaluation"],
    ["training"],
    ["detector"],
    ["sampling"],
    ["models"],
    ["preprocessing"],
    ["io"],
    ["execution"],
    ["backends"],
    ["utils"],
]
DEPTH = {package: depth for depth, layer in enumerate(LAYERS) for package in layer}
MODULES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}


def iter_imports(path):
    """Yield every imported module, including imports in functions and under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


GRAPH = {module: set(iter_imports(path)) for module, path in MODULES.items()}


def get_depth(module):
    return DEPTH[module.split(".")[1]]


def test_no_module_imports_a_higher_layer():
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} == DEPTH.keys()
    layered_modules = MODULES.keys() - {"gpu_sampling", "gpu_sampling.__main__"}
    pairs = [(module, name) for module in layered_modules for name in GRAPH[module] & layered_modules]
    assert len(pairs) > 100
    assert [(module, name) for module, name in pairs if get_depth(name) < get_depth(module)] == []


def test_modules_have_no_import_cycle():
    assert set(graphlib.TopologicalSorter(GRAPH).static_order()) >= MODULES.keys()


def get_package(module):
    return ".".join(module.split(".")[:2])


def test_reports_sheets_and_simulations_do_not_import_each_other():
    siblings = {f"gpu_sampling.{package}" for package in ("reports", "sheets", "simulation")}
    pairs = {(get_package(module), get_package(name)) for module in GRAPH for name in GRAPH[module]}
    assert {pair for pair in pairs if set(pair) <= siblings} == {(package, package) for package in siblings}


def test_only_cli_mentions_flags():
    declared_flags = re.findall(r'"(--[a-z-]+)"', (ROOT / "cli" / "arguments.py").read_text(encoding="utf-8"))
    pattern = re.compile(rf"({'|'.join(declared_flags)}|--no-[a-z]+)\b")
    files = [path for suffix in ("py", "html", "js") for path in ROOT.rglob(f"*.{suffix}")]
    packages = {path.relative_to(ROOT).parts[0] for path in files if pattern.search(path.read_text("utf-8"))}
    assert packages == {"cli"}


def test_only_cuda_backend_imports_cupy():
    importers = [
        module for module, names in GRAPH.items() if "cupy" in {name.split(".")[0] for name in names}
    ]
    assert importers
    assert all(module.startswith("gpu_sampling.backends.cuda") for module in importers)


def test_array_core_needs_only_core_libraries():
    code = """
import sys
class ImportBlocker:
    def find_spec(self, name, *_):
        if name in "pyarrow pandas polars matplotlib dask distributed cupy filelock tqdm".split():
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, ImportBlocker())
import gpu_sampling as gs
X, y = gs.paper_pool(2000)
rows = gs.sample(X, 60, random_state=0).indices
gs.SVC().fit(X[rows], y[rows]).predict(X)
gs.GaussianMixture(2).fit(X)
job = gs.Job(X)
job.learn(rows, y[rows])
job.pick(5)
job.detector.predict(X)
job.audit(5)
job.estimate()
print(all(getattr(gs, name) for name in gs.__all__))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "True"
