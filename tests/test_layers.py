"""The layers of docs/reference/architecture.md, checked on the source without running it."""

import ast
import graphlib
import importlib
from importlib.util import resolve_name

import pytest
from support import ROOT

PACKAGE = "graphjin_env"
# From the top down. "" is the package's own __init__, which gathers the public names of the layers below it.
LAYERS = [
    ["__main__"],
    ["cli"],
    ["integrations"],
    ["training", "evaluation", "sft"],
    [""],
    ["runner", "pool", "step", "external", "client"],
    ["_core.scheduling"],
    ["_core.episodes"],
    ["_core.policies"],
    ["_core.transport", "_core.storage"],
    ["_core.concurrency"],
    ["errors"],
    ["_core.types", "_core.pickles", "_core", "stats"],
    ["sandbox"],
]
DEPTH = {place: depth for depth, places in enumerate(LAYERS) for place in places}
NAMED_TUPLE_API = {"_asdict", "_replace", "_fields", "_make"}
TRANSFORMERS_API = {"_attn_implementation"}  # which has no public name
# A RayRunner calls a policy in another process, exactly as a Runner does in this one.
POLICY_CALLS = {"Batched", "Call", "answering", "awaited", "check_callable", "current_call", "linger_after", "route"}
ALLOWED_PRIVATE = {
    f"{PACKAGE}.integrations": {"replacing"},  # the one safe way to write a file
    f"{PACKAGE}.integrations.ray": {*POLICY_CALLS, "ask", "map_leaves", "runs_of", "note_blameless_wait"},
}


class Source:
    def __init__(self, path):
        self.path = path.relative_to(ROOT)
        self.name = ".".join(self.path.with_suffix("").parts).removesuffix(".__init__")
        self.tree = ast.parse(path.read_text("utf-8"))

    def imports(self):
        """Each (module, name) that it imports from the package. A module that is imported whole has no name."""
        found = []
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Import):
                found += [(alias.name, None) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), ".".join(self.path.parent.parts))
                for alias in node.names:
                    whole = f"{module}.{alias.name}"
                    found.append((whole, None) if whole in MODULES else (module, alias.name))
        return [(module, name) for module, name in found if module.partition(".")[0] == PACKAGE]

    def foreign_attributes(self):
        """Each use, other than on self, of an underscore attribute whose name this module does not define."""
        nodes = list(ast.walk(self.tree))
        attributes = [node for node in nodes if isinstance(node, ast.Attribute) and is_private(node.attr)]
        on_self = [node for node in attributes if ast.unparse(node.value) in ("self", "cls", "super()")]
        own = {node.attr for node in on_self if isinstance(node.ctx, ast.Store)} | NAMED_TUPLE_API | TRANSFORMERS_API
        for member in (member for node in nodes if isinstance(node, ast.ClassDef) for member in node.body):
            own.add(member.target.id if isinstance(member, ast.AnnAssign) else getattr(member, "name", None))
        return [
            f"{self.path}:{node.lineno}: {ast.unparse(node)}"
            for node in set(attributes) - set(on_self)
            if node.attr not in own and ast.unparse(node.value) not in ("os", "sys")  # as in the documented os._exit
        ]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def place(module):
    parts = module.split(".")[1:]
    return ".".join(parts[:2] if parts[:1] == ["_core"] else parts[:1])


def is_public(module, name):
    if place(module) == "integrations":  # which cannot be imported without its framework
        return not is_private(module.rpartition(".")[2]) and not is_private(name or "")
    if any(map(is_private, module.split("."))):
        return False
    return name is None or name in importlib.import_module(module).__all__


MODULES = {source.name: source for source in map(Source, sorted((ROOT / PACKAGE).rglob("*.py")))}
EXAMPLES = [Source(path) for path in sorted((ROOT / "examples").rglob("*.py")) if "build" not in path.parts]
INTEGRATIONS = [source for name, source in MODULES.items() if place(name) == "integrations"]


def test_every_module_has_a_layer():
    assert {place(name) for name in MODULES} - DEPTH.keys() == set()


def test_imports_point_down():
    upward = [
        f"{name} imports {module}"
        for name, source in MODULES.items()
        for module, _ in source.imports()
        if DEPTH[place(module)] < DEPTH[place(name)]
    ]
    assert upward == []


@pytest.mark.parametrize("unit", [str, place], ids=["modules", "folders"])
def test_imports_form_no_cycle(unit):
    graph = graphlib.TopologicalSorter()
    for name, source in MODULES.items():
        graph.add(unit(name), *{unit(module) for module, _ in source.imports()} - {unit(name)})
    graph.prepare()  # raises a CycleError that lists the cycle
    assert graph.get_ready()


@pytest.mark.parametrize("source", INTEGRATIONS + EXAMPLES, ids=lambda source: str(source.path))
def test_integrations_and_examples_import_only_public_names(source):
    imports = [one for one in source.imports() if not place(one[0]) == place(source.name) == "integrations"]
    assert {name for module, name in imports if not is_public(module, name)} == ALLOWED_PRIVATE.get(source.name, set())


def test_the_hosted_client_needs_no_scheduler():
    needed, pending = set(), {f"{PACKAGE}.client"}
    while pending:
        needed |= pending
        pending = {module for name in pending for module, _ in MODULES[name].imports()} - needed
    assert "_core.scheduling" not in map(place, needed)


def test_no_module_reaches_an_underscore_attribute_of_another():
    assert [use for source in [*MODULES.values(), *EXAMPLES] for use in source.foreign_attributes()] == []
