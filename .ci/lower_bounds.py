"""Prints a constraints file that pins everything that users install to its lower bound."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
optional = [line for name in extras.keys() - {"dev", "benchmarks"} for line in extras[name]]

for requirement in map(Requirement, sorted(project["dependencies"] + optional)):
    (bound,) = (specifier.version for specifier in requirement.specifier if specifier.operator == ">=")
    print(f"{requirement.name}=={bound}")
