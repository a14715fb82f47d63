"""Steady-state combustion (MINPACK-2's dsscfg): the temperature v of a burning slab.

v solves -laplace(v) = lambda * exp(v) on the unit square, and is zero on its edge.

python examples/combustion.py [--grid 200] [--device cuda] [--picture combustion.png]
"""

import argparse
from importlib import import_module
from pathlib import Path

import numpy as np

import tallywood as tw


def start(xp, ny, nx, reaction):
    """The standard first guess, which grows as the root of the distance to the edge."""
    y, x = xp.arange(1, ny + 1) / (ny + 1), xp.arange(1, nx + 1) / (nx + 1)
    distance = xp.minimum(xp.minimum(y, 1 - y)[:, None], xp.minimum(x, 1 - x))
    return reaction / (reaction + 1) * xp.sqrt(distance)


def _coefficients(ny, nx, reaction):
    hy, hx = 1 / (ny + 1), 1 / (nx + 1)
    return hy / hx, hx / hy, reaction * hx * hy


def energy(v, reaction):
    """The value and the gradient, in array code that runs on NumPy and on CuPy."""
    ny, nx = v.shape
    across, down, source = _coefficients(ny, nx, reaction)
    bordered = np.pad(v, 1)
    dx, dy = np.diff(bordered[1:-1], axis=1), np.diff(bordered[:, 1:-1], axis=0)
    heat = source * np.exp(v)
    conduction = across / 2 * (dx * dx).sum() + down / 2 * (dy * dy).sum()
    gradient = -across * np.diff(dx, axis=1) - down * np.diff(dy, axis=0) - heat
    return conduction - heat.sum() - source * (nx + ny + 1), gradient


def fused_energy(like, reaction):
    """`energy` as one CUDA kernel, for arrays like this one. It reuses its outputs."""
    cp = import_module("cupy")
    code = Path(__file__).with_suffix(".cu").read_text()
    real = "float" if like.dtype == np.float32 else "double"
    kernel = cp.RawModule(code=code, options=(f"-DREAL={real}",)).get_function("energy")
    blocks = min(len(like), 2048)
    value, gradient = cp.empty(()), cp.empty_like(like)
    scratch = cp.empty(blocks), cp.zeros(1, cp.uint32)
    arguments = gradient, *like.shape, *_coefficients(*like.shape, reaction), *scratch, value

    def fun(v):
        kernel((blocks,), (256,), (v, *arguments))
        return value, gradient

    return fun


def draw(free, capped, cap, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10.5, 3.3), layout="constrained")
    *maps, section = figure.subplots(1, 3)
    x = np.linspace(0, 1, len(free) + 2)
    levels = np.linspace(0, np.ceil(free.max() * 20) / 20, 25)
    cases = (free, "No bounds"), (capped, f"v ≤ {cap:g}")
    for axes, (v, title) in zip(maps, cases, strict=True):
        shades = axes.contourf(x, x, np.pad(v, 1), levels, cmap="inferno")
        axes.set(title=title, aspect="equal", xlabel="x", ylabel="y")
        section.plot(x, np.pad(v[len(v) // 2], 1), label=title)
    maps[1].contour(x, x, np.pad(capped == cap, 1), [0.5], colors="white", linewidths=1)
    maps[1].text(0.5, 0.5, "at the\nbound", color="white", ha="center", va="center")
    figure.colorbar(shades, ax=maps, label="temperature v", ticks=levels[::4], format="%.2f")
    section.set(title="Along y = 0.5", xlabel="x", ylabel="v")
    section.legend(frameon=False, loc="lower center")
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--grid", type=int, default=200, help="points along each side")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--picture", type=Path, help="a file to draw in; needs Matplotlib")
    options = parser.parse_args()
    reaction, cap, on_gpu = 5.0, 0.3, options.device == "cuda"
    v0 = start(import_module("cupy") if on_gpu else np, options.grid, options.grid, reaction)
    fun = fused_energy(v0, reaction) if on_gpu else lambda v: energy(v, reaction)
    solutions = []
    for name, bounds in ("no bounds", None), (f"v <= {cap}", (None, cap)):
        # The gradient shrinks with the cells' area, so only the value decides when to stop.
        result = tw.minimize(fun, v0, bounds, maxcor=8, ftol=1e-14, gtol=0)
        print(f"{name}: {result.fun:.10f} after {result.nit} iterations. {result.message}")
        solutions.append(result.x.get() if on_gpu else result.x)
    if options.picture:
        draw(*solutions, cap, options.picture)


if __name__ == "__main__":
    main()
