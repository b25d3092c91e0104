"""Callers use the `Model` interface, and never a model's class."""

import ast
import inspect
from pathlib import Path

import gpu_sampling
import gpu_sampling.models.serialization  # imports every model class
from gpu_sampling.models.learner import Model


def iter_tested_class_names(path):
    """Yield the class names in `isinstance` and `issubclass` calls, patterns and `type(x)` comparisons."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        match node:
            case ast.Call(func=ast.Name(id="isinstance" | "issubclass"), args=[_, classes]):
                pass
            case ast.MatchClass(cls=classes):
                pass
            case ast.Compare(left=ast.Call(func=ast.Name(id="type")), comparators=[classes]):
                pass
            case _:
                continue
        yield from (name.id for name in ast.walk(classes) if isinstance(name, ast.Name))
        yield from (name.attr for name in ast.walk(classes) if isinstance(name, ast.Attribute))


def test_model_classes_are_not_type_tested_outside_their_modules():
    model_paths = {model.__name__: Path(inspect.getfile(model)) for model in Model.__subclasses__()}
    assert len(model_paths) >= 8
    violations = [
        (path.name, name)
        for path in Path(gpu_sampling.__file__).parent.rglob("*.py")
        for name in iter_tested_class_names(path)
        if model_paths.get(name, path) != path
    ]
    assert violations == []
