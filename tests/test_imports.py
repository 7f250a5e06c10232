import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torchtpuemb

PACKAGE = Path(torchtpuemb.__file__).parent
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
    if not path.stem.endswith("_pb2")
}

# Each part may import only those on earlier lines. `__init__` is the package's public face.
LAYERS = [
    ["_autocast", "_paths", "_threading", "_recycling"],
    ["_jit", "_torch", "proto", "bags"],
    ["rules", "hashing", "_parallel"],
    ["init"],
    ["config"],
    ["plan"],
    ["distributed"],
    ["storage"],
    ["gradient"],
    ["backends"],
    ["keys"],
    ["table"],
    ["lookup", "stock_optimizers"],
    ["nn", "optim"],
    ["transfer"],
    ["tensorflow", "serving", "retrieval"],
    ["checkpoint", "ops"],
    ["__init__"],
    ["lightning", "models"],
    ["jobs"],
    ["cli"],
    ["__main__"],
]
LAYER_OF = {part: number for number, parts in enumerate(LAYERS) for part in parts}

HOOKS = {"_apply", "_load_from_state_dict", "_save_to_state_dict"}  # for a subclass of `Module` to extend
NAMED_TUPLE = {"_asdict", "_fields", "_make", "_replace"}


def imports(tree):
    """The dotted name of everything that is imported, also inside functions and for type checkers."""
    if isinstance(tree, ast.Import):
        return [alias.name for alias in tree.names]
    if isinstance(tree, ast.ImportFrom):
        return [f"{tree.module}.{alias.name}" for alias in tree.names]
    return [name for child in ast.iter_child_nodes(tree) for name in imports(child)]


def own_imports(tree):
    """The modules of the package that `tree` imports from."""
    for name in imports(tree):
        package, *path = name.split(".")
        if package == "torchtpuemb":
            inner_first = [path[:end] for end in range(len(path), -1, -1)]
            names = [".".join(own) for start in inner_first for own in (start, [*start, "__init__"])]
            yield next(name for name in names if name in MODULES)


def part_of(module):
    return module.split(".")[0]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield ast.unparse(node).removeprefix("self.")


def private_uses(tree, ours):
    """Private names that `tree` imports or reads, other than those that only the package defines."""
    inherited = {*dir(torch.nn.Module()), *dir(torch.optim.SGD([torch.ones(1)]))} - HOOKS
    theirs = {*dir(torch), *dir(torch.Tensor), *inherited}
    for name in imports(tree):
        if not name.startswith("torchtpuemb") and any(map(is_private, name.split("."))):
            yield name
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(owner, name) | ast.Call(
                ast.Name("getattr" | "hasattr" | "setattr"), [owner, ast.Constant(name), *_]
            ) if is_private(name) and name not in NAMED_TUPLE:
                taken = inherited if ast.unparse(owner) in ("self", "super()") else theirs | HOOKS
                if name in taken or name not in ours | HOOKS:
                    yield f"{ast.unparse(owner)}.{name}"


def test_importing_the_package_leaves_the_heavy_libraries_out():
    code = "import sys, torchtpuemb; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "torchtpuemb" in loaded
    assert not {"torch_xla", "lightning", "pyarrow", "matplotlib", "tensorflow"} & set(loaded)


def test_one_module_imports_torch_xla():
    importers = [
        module
        for module, tree in MODULES.items()
        if any(name.split(".")[0] == "torch_xla" for name in imports(tree))
    ]
    assert importers == ["backends.xla.xla"]


def test_imports_run_one_way():
    graph = {module: set(own_imports(tree)) - {module} for module, tree in MODULES.items()}
    upward = [
        f"{module} imports {other}"
        for module, others in graph.items()
        for other in others
        if part_of(other) != part_of(module) and LAYER_OF[part_of(other)] >= LAYER_OF[part_of(module)]
    ]
    assert upward == []
    # `from package import module` names the package only in passing.
    inside = {module: others for module, others in graph.items() if not module.endswith("__init__")}
    graphlib.TopologicalSorter(inside).prepare()


def device_questions(tree):
    """The places where `tree` asks what kind of device something is on, or which back end it has."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(_, "is_cpu" | "is_cuda" | "is_xla"):
                yield ast.unparse(node)
            case ast.Compare() | ast.Match() if re.search(
                r"device\w*\.type|['\"](cpu|cuda|xla)['\"]", ast.unparse(getattr(node, "subject", node))
            ):
                yield ast.unparse(node).splitlines()[0]
    # The public names come from there.
    allowed = ("xla.xla.device", "xla.xla.mesh", "xla.batches.global_batch", "xla.batches.local_batch")
    for name in imports(tree):
        if re.match(r"torchtpuemb\.backends\.(cpu|tensor|xla)\b", name) and not name.endswith(allowed):
            yield name


def test_only_back_ends_strategies_and_the_choice_of_device_ask_which_device_it_is():
    asking = {module: found for module, tree in MODULES.items() if (found := list(device_questions(tree)))}
    may_ask = ("backends.", "lightning.", "jobs.run.placement")
    assert {module: found for module, found in asking.items() if not module.startswith(may_ask)} == {}


@pytest.mark.parametrize(
    "code",
    [
        "weight.is_xla",
        "weight.device.type == kind",
        "where == torch.device('cpu')",
        "match place.device.type:\n case _: pass",
        "from torchtpuemb.backends.xla import xla",
    ],
)
def test_a_question_about_the_device_is_found(code):
    assert len(list(device_questions(ast.parse(code)))) == 1


def test_private_apis_are_used_only_in_the_file_for_their_library():
    ours = {name for tree in MODULES.values() for name in defined_names(tree)}
    strays = {
        f"{module}: {use}"
        for module, tree in MODULES.items()
        if module not in ("_torch", "backends.xla.xla", "_jit")
        for use in private_uses(tree, ours)
    }
    assert strays == set()


@pytest.mark.parametrize(
    "code",
    [
        "from torch.fx.experimental import _config",
        "import numba._dispatcher",
        "trainer._accelerator_connector",
        "getattr(state, '_metadata', None)",
        "self._parameters = {}",
        "self._values = tensor._values()",
    ],
)
def test_a_private_use_is_found(code):
    tree = ast.parse(code)
    assert len(list(private_uses(tree, set(defined_names(tree))))) == 1
