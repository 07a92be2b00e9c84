"""Rules for the source itself: imports go one way, steps answer for themselves, and nothing stored is unpickled."""

import ast
import functools
import graphlib
from importlib.util import resolve_name
from pathlib import Path

import pytest

from torch_loaders import extend

PACKAGE = Path(__file__).parent.parent / "torch_loaders"
LAYERS = [
    ["core"],
    ["io"],
    ["distributed"],
    ["transforms"],
    ["workers"],
    ["tokenize", "cache"],
    ["sources"],
    ["formats"],
    ["frameworks", "sagemaker"],
    ["inspection"],
    ["pipe"],
    ["api"],
    ["extend", "testing"],
    ["media", "recipes", "smp", "huggingface", "lightning"],
    ["trl", "detect"],
    ["cli"],
    ["__init__", "__main__"],
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}

BASE_KINDS = {"Node", "Indexed", "Routed", "Stream", "Stage", "Feed"}
KNOWN_STEPS = {
    # A plain map() after to_jax() must run after the transfer, so that step takes the function out of it.
    "frameworks/jax/feed.py": {"Mapped", "MappedStream", "Map"},
    # So must the plain stages after to_torch("cuda"), while the copy runs ahead.
    "frameworks/cuda/feed.py": {"Mapped", "MappedStream"},
}

PICKLERS = {"pickle", "_pickle", "cloudpickle", "dill", "joblib", "marshal", "shelve"}
LOADERS = {"torch.load", "numpy.load", "pandas.read_pickle"}
# These unpickle only bytes that a process of the same job has just made in memory.
MESSENGERS = {
    "frameworks/loader.py",
    "distributed/failure.py",
    "distributed/messages.py",
    "distributed/pickling.py",
    "workers/processes.py",
    "workers/on_executor.py",
    "workers/pool.py",
    "pipe.py",
    "recipes/_queue_workers.py",
    "tokenize/source.py",
}


@functools.cache
def sources():
    files = {path.relative_to(PACKAGE).as_posix(): path for path in sorted(PACKAGE.rglob("*.py"))}
    return {file: ast.parse(path.read_bytes()) for file, path in files.items()}


def layer_of(file):
    return file.split("/")[0].removesuffix(".py")


def imports(file, tree):
    """Each import as its local and its full name, also inside functions and under TYPE_CHECKING."""
    package = ".".join(["torch_loaders", *file.split("/")[:-1]])
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.asname or alias.name, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from ((alias.asname or alias.name, f"{module}.{alias.name}") for alias in node.names)


def own_imports(file, tree):
    names = (name for _, name in imports(file, tree) if name.split(".")[0] == "torch_loaders")
    # Pipe's methods for images call upwards, when they are used, into a package that is built on `extend`.
    names = (name for name in names if file != "pipe.py" or not name.startswith("torch_loaders.media."))
    return [name for name in names if name != "torch_loaders.__version__"]


def beyond_extend(file, tree):
    """What the media package takes from the library that another package could not."""
    names = own_imports(file, tree) if layer_of(file) == "media" else []
    public = {f"torch_loaders.extend.{name}" for name in extend.__all__}
    return [name for name in names if name not in public and not name.startswith("torch_loaders.media.")]


def imports_out_of_order(file, tree):
    own = layer_of(file)
    layers = {name: [*name.split("."), "__init__"][1] for name in own_imports(file, tree)}
    return [name for name, layer in layers.items() if layer != own and DEPTH.get(layer, len(LAYERS)) >= DEPTH[own]]


def private_imports(file, tree):
    return [name for name in own_imports(file, tree) if name.rpartition(".")[2].startswith("_")]


@functools.cache
def step_classes():
    """The package of each class of node, stage or feed, by name."""
    classes = [(file, node) for file, tree in sources().items() for node in tree.body if isinstance(node, ast.ClassDef)]
    found, count = dict.fromkeys(BASE_KINDS), 0
    while count < (count := len(found)):
        found |= {node.name: layer_of(file) for file, node in classes if found.keys() & map(ast.unparse, node.bases)}
    return {name: package for name, package in found.items() if name not in BASE_KINDS}


def switches_on_steps(file, tree):
    """Tests of a step's class, outside the package that defines it."""
    tested = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "issubclass"):
            tested.append(node.args[1])
        elif isinstance(node, ast.Compare) and ast.unparse(node.left).startswith("type("):
            tested += node.comparators
        elif isinstance(node, ast.MatchClass):
            tested.append(node.cls)
    constants = {ast.unparse(node.targets[0]): node.value for node in tree.body if isinstance(node, ast.Assign)}
    parts = [part for kinds in tested for part in ast.walk(constants.get(ast.unparse(kinds), kinds))]
    known = dict(imports(file, tree))
    names = {known.get(text := ast.unparse(part), text).rpartition(".")[2] for part in parts}
    foreign = {name for name in names if step_classes().get(name, layer_of(file)) != layer_of(file)}
    own = {node.name for node in tree.body if isinstance(node, ast.ClassDef)}
    return sorted(foreign - own - KNOWN_STEPS.get(file, set()))


def import_cycle(trees):
    """Modules that import one another in a ring, if any do."""
    files = {f"torch_loaders/{file[:-3]}".removesuffix("/__init__").replace("/", "."): file for file in trees}
    graph = {
        file: {files.get(name) or files.get(name.rpartition(".")[0]) for name in own_imports(file, tree)} - {file, None}
        for file, tree in trees.items()
    }
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


def unpickling(file, tree):
    known = dict(imports(file, tree))
    found = [
        name
        for name in known.values()
        if name.split(".")[0] in PICKLERS and layer_of(file) in ("io", "cache", "formats", "media")
    ]
    for node in ast.walk(tree):
        if isinstance(node, ast.keyword) and node.arg == "allow_pickle" and ast.unparse(node.value) != "False":
            found.append(node.arg)
        elif isinstance(node, ast.Name | ast.Attribute):
            first, *rest = ast.unparse(node).split(".")
            parts = [*known.get(first, first).split("."), *rest]
            name, forbidden = ".".join(parts), {"load", "open", "Unpickler"}
            if file not in MESSENGERS:
                forbidden.add("loads")
            if name in LOADERS or (PICKLERS.union(["pickling"]).intersection(parts) and parts[-1] in forbidden):
                found.append(name)
    return found


def test_every_file_has_a_layer():
    assert set(map(layer_of, sources())) == set(DEPTH)


def test_only_files_that_unpickle_are_excused():
    assert [file for file in MESSENGERS if not unpickling(f"{file}, not excused", sources()[file])] == []


@pytest.mark.parametrize("rule", [imports_out_of_order, beyond_extend, private_imports, switches_on_steps, unpickling])
def test_the_package_keeps_the_rule(rule):
    assert {file: found for file, tree in sources().items() if (found := rule(file, tree))} == {}


@pytest.mark.parametrize(
    ("rule", "file", "code"),
    [
        (imports_out_of_order, "core/a.py", "from ..io.paths import is_url"),
        (imports_out_of_order, "formats/csv/a.py", "def f():\n from ... import pipe"),
        (imports_out_of_order, "workers/a.py", "if TYPE_CHECKING:\n import torch_loaders.pipe"),
        (imports_out_of_order, "sources/a.py", "from torch_loaders import read_csv"),
        (imports_out_of_order, "sources/a.py", "import torch_loaders as tl"),
        (imports_out_of_order, "smp.py", "from .recipes import arrays"),
        (beyond_extend, "media/a.py", "from ..core.errors import RowError"),
        (beyond_extend, "media/a.py", "from ..extend import CustomRows"),
        (private_imports, "recipes/a.py", "from ..workers.processes import _stop"),
        (switches_on_steps, "inspection/a.py", "isinstance(node, Cache)"),
        (switches_on_steps, "inspection/a.py", "isinstance(node, Indexed | Mapped)"),
        (switches_on_steps, "cache/a.py", "isinstance(node.stage, (str, crop.Crop))"),
        (switches_on_steps, "cli.py", "from .cache.node import Cache as Stored\nisinstance(node, Stored)"),
        (switches_on_steps, "workers/a.py", "KINDS = (Take, Skip)\nisinstance(node, KINDS)"),
        (switches_on_steps, "frameworks/a.py", "type(node.stage) is Map"),
        (switches_on_steps, "pipe.py", "match feed:\n case Converted(): pass"),
        (unpickling, "cache/a.py", "import pickle"),
        (unpickling, "core/a.py", "from pickle import loads as read\nread(data)"),
        (unpickling, "sources/a.py", "from ..workers.pickling import loads\nloads(data)"),
        (unpickling, "pipe.py", "import pickle\npickle.load(file)"),
        (unpickling, "sources/a.py", "import numpy as np\nnp.load(path)"),
        (unpickling, "sources/a.py", "read_array(file, allow_pickle=True)"),
    ],
)
def test_the_rule_finds_a_breach(rule, file, code):
    assert rule(file, ast.parse(code))


@pytest.mark.parametrize("code", ["isinstance(node, Indexed | Routed | Stream)", "isinstance(node, Cache)"])
def test_base_kinds_and_a_packages_own_steps_may_be_tested(code):
    assert not switches_on_steps("cache/a.py", ast.parse(code))


def test_only_steps_that_are_tested_are_excused():
    for file, names in KNOWN_STEPS.items():
        assert set(switches_on_steps(f"{file}, not excused", sources()[file])) == names


def test_no_modules_import_one_another():
    assert import_cycle(sources()) == []


@pytest.mark.parametrize(
    "code", ["from .a import f", "def g():\n from . import a", "if TYPE_CHECKING:\n import torch_loaders.io.a"]
)
def test_a_cycle_is_found(code):
    trees = {"io/a.py": ast.parse("from .b import g"), "io/b.py": ast.parse("from .c import h")}
    assert not import_cycle(trees | {"io/c.py": ast.parse("")})
    assert set(import_cycle(trees | {"io/c.py": ast.parse(code)})) == {*trees, "io/c.py"}
