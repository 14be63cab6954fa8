"""Solves Poisson's equation with PETSc's conjugate gradients and multigrid, and prints the solution's norm."""

import sys

import petsc4py

petsc4py.init(sys.argv)
from petsc4py import PETSc  # noqa: E402 - PETSc reads its options on import

side = PETSc.Options().getInt("side", 60)
grid = PETSc.DMDA().create([side, side], stencil_width=1)
matrix, right, solution = grid.createMat(), grid.createGlobalVec(), grid.createGlobalVec()
row, column = PETSc.Mat.Stencil(), PETSc.Mat.Stencil()
(left, end), (bottom, top) = grid.getRanges()
for i in range(left, end):
    for j in range(bottom, top):
        row.index = (i, j)
        for x, y, value in (i, j, 4), (i - 1, j, -1), (i + 1, j, -1), (i, j - 1, -1), (i, j + 1, -1):
            if 0 <= x < side and 0 <= y < side:
                column.index = (x, y)
                matrix.setValueStencil(row, column, value)
matrix.assemble()
right.set(1)
solver = PETSc.KSP().create()
solver.setOperators(matrix)
solver.setType("cg")
solver.getPC().setType("gamg")
solver.setTolerances(rtol=1e-12)
solver.setFromOptions()
solver.solve(right, solution)
PETSc.Sys.Print(f"norm {solution.norm():.8g}")
