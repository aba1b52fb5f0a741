"""Following an index through the source of a dataset's `__getitem__`, without running it.

A wrapper's list of integers may hold indices or labels, and only its code tells which. Calling
that code in a watched job could change what the job gets, so its syntax tree is read instead.
"""

import ast
import inspect
import textwrap
from functools import lru_cache
from numbers import Integral
from types import FunctionType
from typing import Any, NamedTuple

from harness.system.signal_handlers import suppress_ours

_DEEPEST_CALL = 3
_UNKNOWN: Any = object()

# What is done to the index, in order. An integer is added to it, and anything else is indexed.
Steps = tuple[Any, ...]


class Read(NamedTuple):
    """A place where `__getitem__` indexes something that the dataset holds."""

    name: str  # of the attribute
    store: Any  # its value
    steps: Steps  # that lead from the sample's index to the store's


def reads_of(dataset: Any) -> list[Read] | None:
    """Return what a sample's index is used to read, or None if there is no source to tell by."""
    flow = _Flow(dataset)
    return flow.reads if flow.call("__getitem__", [()], type(dataset).__mro__, 0) else None


def is_frame(value: Any) -> bool:
    return _is_pandas(value) and value.ndim == 2


def _is_pandas(value: Any) -> bool:
    return type(value).__module__.startswith("pandas") and hasattr(value, "iloc")


@lru_cache(maxsize=256)
def _syntax_of(function: FunctionType) -> ast.FunctionDef | None:
    with suppress_ours(OSError, SyntaxError, TypeError, IndexError):
        tree = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
        if isinstance(tree, ast.FunctionDef) and tree.args.args:
            return tree
    return None


class _Scope(NamedTuple):
    """One method's run."""

    own_name: str  # usually "self"
    indices: dict[str, Steps]  # the variables that hold the index, or something made from it
    bases: tuple[type, ...]  # in which `super()` looks
    depth: int


class _Flow:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self.reads: list[Read] = []

    def call(
        self, name: str, arguments: list[Steps | None], classes: tuple[type, ...], depth: int
    ) -> bool:
        """Follow the arguments through a method, and return whether its source was found."""
        owner = next((cls for cls in classes if name in vars(cls)), None)
        function = vars(owner)[name] if owner else None
        if not (owner and isinstance(function, FunctionType) and (tree := _syntax_of(function))):
            return False
        own_name, *names = (each.arg for each in tree.args.args)
        indices = {
            n: steps for n, steps in zip(names, arguments, strict=False) if steps is not None
        }
        self._run(tree.body, _Scope(own_name, indices, classes[classes.index(owner) + 1 :], depth))
        return True

    def _run(self, body: list[ast.stmt], scope: _Scope) -> bool:
        """Follow some statements, and return whether they are sure to leave the method."""
        for statement in body:
            if isinstance(statement, ast.If):
                if (holds := self._value(statement.test, scope)) is _UNKNOWN or not _is_plain(
                    holds
                ):
                    self._run_perhaps([statement.body, statement.orelse], scope)
                elif self._run(statement.body if holds else statement.orelse, scope):
                    return True
            elif isinstance(statement, ast.Try | ast.With | ast.For | ast.While):
                for item in getattr(statement, "items", ()):
                    self._steps(item.context_expr, scope)
                self._forget(getattr(statement, "target", None), scope)
                self._run(statement.body, scope)
            elif isinstance(statement, ast.AugAssign):
                value = ast.BinOp(statement.target, statement.op, statement.value)
                self._assign([statement.target], value, scope)
            elif isinstance(statement, ast.Assign):
                self._assign(statement.targets, statement.value, scope)
            elif isinstance(statement, ast.AnnAssign) and statement.value:
                self._assign([statement.target], statement.value, scope)
            elif isinstance(statement, ast.Return | ast.Expr) and statement.value:
                self._steps(statement.value, scope)
                if isinstance(statement, ast.Return):
                    return True
        return False

    def _run_perhaps(self, branches: list[list[ast.stmt]], scope: _Scope) -> None:
        """Follow branches of which any may run, and keep the variables on which they agree."""
        outcomes = []
        for branch in branches:
            own = scope._replace(indices=dict(scope.indices))
            if not self._run(branch, own):
                outcomes.append(own.indices)
        scope.indices.clear()
        for name, steps in outcomes[0].items() if outcomes else ():
            if all(name in each and are_same_steps(each[name], steps) for each in outcomes):
                scope.indices[name] = steps

    def _assign(self, targets: list[ast.expr], value: ast.expr, scope: _Scope) -> None:
        steps = self._steps(value, scope)
        for target in targets:
            self._forget(target, scope)
            if isinstance(target, ast.Name) and steps is not None:
                scope.indices[target.id] = steps

    def _forget(self, target: ast.expr | None, scope: _Scope) -> None:
        for node in ast.walk(target) if target else ():
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                scope.indices.pop(node.id, None)

    def _steps(self, node: ast.AST, scope: _Scope) -> Steps | None:
        """Note the reads in an expression. If it is made from the index, return how."""
        match node:
            case ast.Name(id=name):
                return scope.indices.get(name)
            case (
                ast.Call(func=ast.Name(id="int"), args=[inner])
                | ast.Call(func=ast.Attribute(value=inner, attr="item" | "tolist"), args=[])
            ):
                return self._steps(inner, scope)
            case ast.BinOp(left=left, op=ast.Add(), right=right):
                for index, other in ((left, right), (right, left)):
                    if isinstance(offset := self._value(other, scope), Integral):
                        steps = self._steps(index, scope)
                        return None if steps is None else (*steps, int(offset))
            case ast.Call(func=ast.Attribute(value=owner, attr=name), args=arguments) if (
                classes := self._classes_behind(owner, scope)
            ):
                given = [self._steps(each, scope) for each in arguments]
                if scope.depth < _DEEPEST_CALL and any(each is not None for each in given):
                    self.call(name, given, classes, scope.depth + 1)
                return None
            case (
                ast.Subscript(value=owner, slice=index)
                | ast.Call(func=ast.Attribute(value=owner, attr="__getitem__"), args=[index])
            ):
                store = self._value(owner, scope)
                row = index.elts[0] if isinstance(index, ast.Tuple) and index.elts else index
                if store is not _UNKNOWN and (steps := self._steps(row, scope)) is not None:
                    self.reads.append(Read(ast.unparse(owner).rpartition(".")[2], store, steps))
                    return (*steps, store)
        for child in ast.iter_child_nodes(node):
            self._steps(child, scope)
        return None

    def _classes_behind(self, node: ast.expr, scope: _Scope) -> tuple[type, ...]:
        """Return the classes in which `self.method` or `super().method` is looked for."""
        match node:
            case ast.Name(id=scope.own_name):
                return type(self._dataset).__mro__
            case ast.Call(func=ast.Name(id="super")):
                return scope.bases
        return ()

    def _value(self, node: ast.expr, scope: _Scope) -> Any:
        """Return the value of an expression that needs none of the user's code to run."""
        match node:
            case ast.Constant(value=constant):
                return constant
            case ast.Name(id=scope.own_name):
                return self._dataset
            case ast.Attribute(value=inner, attr=name):
                return _attribute(self._value(inner, scope), name)
            case ast.Subscript(value=inner, slice=ast.Constant(value=str(key))):
                owner = self._value(inner, scope)
                if type(owner) is dict or is_frame(owner):
                    return owner.get(key, _UNKNOWN)
            case ast.UnaryOp(op=ast.Not(), operand=inner):
                if _is_plain(value := self._value(inner, scope)):
                    return not value
            case ast.Compare(left=left, ops=[ast.Eq() | ast.NotEq() as op], comparators=[right]):
                first, second = self._value(left, scope), self._value(right, scope)
                if _is_plain(first) and _is_plain(second):
                    return (first == second) == isinstance(op, ast.Eq)
            case ast.Compare(
                left=left, ops=[ast.Is() | ast.IsNot() as op], comparators=[ast.Constant(None)]
            ):
                if (value := self._value(left, scope)) is not _UNKNOWN:
                    return (value is None) == isinstance(op, ast.Is)
        return _UNKNOWN


def _attribute(owner: Any, name: str) -> Any:
    if not _is_pandas(owner):
        return getattr(owner, "__dict__", {}).get(name, _UNKNOWN)
    has_plain_index = repr(owner.index[:1]) == "RangeIndex(start=0, stop=1, step=1)"
    if name in ("iloc", "iat", "values") or (name in ("loc", "at") and has_plain_index):
        return owner
    return owner.get(name, _UNKNOWN) if is_frame(owner) else _UNKNOWN


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, str | int | float)


def are_same_steps(first: Steps, second: Steps) -> bool:
    return len(first) == len(second) and all(
        a is b or (type(a) is type(b) is int and a == b) for a, b in zip(first, second, strict=True)
    )
