"""Assembles a kernel's CUDA source. Needs neither CuPy nor a card."""

import ast
import inspect
import re
import textwrap
from collections.abc import Callable
from importlib.resources import files
from typing import Any

from tallywood.kernels import records
from tallywood.kernels.formulas import FORMULAS

# Fused multiply-adds would round otherwise than the CPU does.
OPTIONS = ("-std=c++17", "--fmad=false")

_C_TYPES = {"f8": "double", "i8": "long long", "i4": "int", "u4": "unsigned"}
_C_CALLS = {"abs": "fabs", "max": "fmax", "min": "fmin"}
_C_OPERATORS: dict[type, str] = {
    **{ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.USub: "-"},
    **{ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "=="},
}

Define = int | str | Callable[..., Any]


def _to_c(node: ast.AST) -> str:
    match node:
        case ast.Assign([ast.Name(name)], value):
            return f"const double {name} = {_to_c(value)};"
        case ast.Return(ast.expr() as value):
            return f"return {_to_c(value)};"
        case ast.Expr(ast.Constant(str())):
            return ""
        case ast.Tuple([first, second]):
            return f"make_double2({_to_c(first)}, {_to_c(second)})"
        case ast.Constant(float() | int() as number):
            return repr(float(number))
        case ast.Name(name):
            return name
        case ast.UnaryOp(sign, operand):
            return f"({_C_OPERATORS[type(sign)]}{_to_c(operand)})"
        case ast.BinOp(left, operator, right):
            return f"({_to_c(left)} {_C_OPERATORS[type(operator)]} {_to_c(right)})"
        case ast.Compare(left, [comparison], [right]):
            return f"({_to_c(left)} {_C_OPERATORS[type(comparison)]} {_to_c(right)})"
        case ast.IfExp(test, then, otherwise):
            return f"({_to_c(test)} ? {_to_c(then)} : {_to_c(otherwise)})"
        case ast.Call(ast.Name(name) | ast.Attribute(ast.Name("math"), name), arguments):
            return f"{_C_CALLS.get(name, name)}({', '.join(map(_to_c, arguments))})"
    raise NotImplementedError(f"A formula cannot use `{ast.unparse(node)}`")


def device_function(formula: Callable[..., Any], name: str) -> str:
    """A Python formula of floats (assignments, then a return) as a CUDA function."""
    definition = ast.parse(textwrap.dedent(inspect.getsource(formula))).body[0]
    assert isinstance(definition, ast.FunctionDef)
    parameters = ", ".join(f"double {argument.arg}" for argument in definition.args.args)
    body = " ".join(map(_to_c, definition.body))
    return f"__device__ __forceinline__ auto {name}({parameters}) {{ {body} }}"


def _node_struct() -> str:
    fields = (
        f"{_C_TYPES[kind.base.str[1:]]} {name}{''.join(f'[{size}]' for size in kind.shape)};"
        for name, (kind, *_) in (records.NODE.fields or {}).items()
    )
    return f"struct Node {{ {' '.join(fields)} }};"


def assemble(file: str, **defines: Define) -> str:
    """`file`.cu behind the shared constants, formulas and header. A callable is a formula."""
    constants = {
        name: value
        for name, value in vars(records).items()
        if name.isupper() and isinstance(value, int) and 0 <= value < 2**31
    }
    formulas = {formula.__name__: formula for formula in FORMULAS}
    lines = [
        device_function(value, name) if callable(value) else f"#define {name} {value}"
        for name, value in {**constants, **formulas, **defines}.items()
    ]
    folder = files("tallywood.kernels") / "cuda"
    text = "\n".join((folder / name).read_text("utf-8") for name in ("common.cuh", f"{file}.cu"))
    text = re.sub(r'#include "(.+)"', lambda found: (folder / found[1]).read_text("utf-8"), text)
    return "\n".join([*lines, _node_struct(), text])
