#!/usr/bin/env python3
"""Fail if the modules of a crate use each other in a cycle.

Modules are compared with their siblings, at every level, and each stands for all that it contains. A name that a module
re-exports counts as that of the child which defines it. Tests are left out.
"""

import argparse
import graphlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

Module = tuple[str, ...]

USE = re.compile(r"^\s*(pub(?:\(\w+\))? )?use ([^;]+);", re.MULTILINE)
INLINE_PATH = re.compile(r"\b(?:crate|super)(?:::\w+)+")


def read_modules(source: Path) -> dict[Module, str]:
    """Each module's code, without comments and tests."""
    modules = {}
    for file in source.rglob("*.rs"):
        path = file.relative_to(source).with_suffix("").parts
        if path[-1] != "tests":
            code = re.sub(r"//.*", "", file.read_text()).split("#[cfg(test)]\nmod tests {")[0]
            modules[path[:-1] if path[-1] in ("mod", "lib") else path] = code
    return modules


def expand(tree: str) -> Iterator[Module]:
    """The paths of one `use`."""
    start, _, group = tree.partition("{")
    if "{" in group:
        sys.exit(f"cannot read the nested groups of `use {tree}`")
    for name in group.rstrip("}").split(","):
        yield tuple(re.findall(r"\w+", start + name.split(" as ")[0]))


def absolute(path: Module, inside: Module, modules: dict[Module, str]) -> Module | None:
    """The path from the crate's root, or None for one of another crate."""
    if path[0] == "crate":
        return path[1:]
    if path[0] == "self":
        return inside + path[1:]
    if path[0] == "super":
        steps = path.count("super")
        return inside[:-steps] + path[steps:]
    return inside + path if (*inside, path[0]) in modules else None


def find_cycle(modules: dict[Module, str]) -> list[Module]:
    used: list[tuple[Module, Module]] = []
    origins: dict[Module, Module] = {}
    for module, code in modules.items():
        paths = [(bool(is_public), path) for is_public, tree in USE.findall(code) for path in expand(tree)]
        paths += [(False, tuple(path.split("::"))) for path in INLINE_PATH.findall(code)]
        for is_public, path in paths:
            if target := absolute(path, module, modules):
                used.append((module, target))
                if is_public:
                    origins[(*module, target[-1])] = target

    graph: dict[Module, set[Module]] = defaultdict(set)
    for module, target in used:
        while target in origins and target not in modules:
            target = origins[target]
        for depth, (own, other) in enumerate(zip(module, target, strict=False), 1):
            if own != other:
                if target[:depth] in modules:
                    graph[module[:depth]].add(target[:depth])
                break
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return list(reversed(error.args[1]))
    return []


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the crate's src folder")
    modules = read_modules(parser.parse_args().source)
    if not modules:
        parser.error("the folder holds no Rust source")
    cycle = find_cycle(modules)
    print(" uses ".join("::".join(module) for module in cycle) or f"no cycle among {len(modules)} modules")
    return int(bool(cycle))


if __name__ == "__main__":
    sys.exit(main())
