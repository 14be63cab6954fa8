"""Times each program with the library and without it, in turns, and prints a Markdown table. `run` starts this."""

import argparse
import os
import re
import subprocess
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import NamedTuple


class Program(NamedTuple):
    prefix: str  # the folder that has it and its MPI
    command: str
    result: str  # a pattern for a number that every run must give
    tolerance: float = 1e-8
    result_file: str = ""  # if it is not printed


PROGRAMS = {
    "espresso": Program("espresso", "pw.x -i silicon.in", r"! +total energy += +(\S+)"),
    "gromacs": Program(
        "debian",
        "gmx_mpi -quiet -nobackup mdrun -s water.tpr -ntomp 1 -pin off -dlb no -notunepme",
        r"(?s)\n +100 +0\.10000\n.*?Potential.*?\n +(\S+)",  # before chaos has blown the rounding up
        1e-4,  # it has single precision
        "md.log",
    ),
    "lammps": Program("lammps", "lmp -in melt.lammps -var steps 1200 -log none", r"(?m)^ +200 +(\S+)"),
    "petsc": Program("lammps", "python laplace.py -side 300", r"norm (\S+)"),
    "hpcc": Program("debian", "hpcc", r"(?s)Success=1.*HPL_Xnorm1=(\S+)", result_file="hpccoutf.txt"),
}
LAST_LINE = re.compile(r"served (\d+) calls and passed (\d+) on to MPI \((\d+) with one rank\), in (\S+) s(.*)")


class Run(NamedTuple):
    seconds: float
    result: float
    in_collectives: float = 0
    served: int = 0
    calls: int = 0  # blocking ones, among several ranks


def run(program: Program, mode: str, two_hosts: bool) -> Run:
    """Mode is a value of HIER_MPI, or empty for no library."""
    folder = Path(program.prefix, "bin").resolve()
    is_debian = program.prefix == "debian"
    agent = "rsh" if is_debian else "ssh"  # Open MPI 4's name for it
    flags = "-n 2 --bind-to core --mca btl self,vader"
    if two_hosts:
        flags = f"-H node0:2,node1:2 -n 4 --bind-to none --mca plm_{agent}_agent on --mca mpi_yield_when_idle 1"
    settings = ["OMP_NUM_THREADS=1", "OPENBLAS_NUM_THREADS=1"]
    if mode:
        library = Path("debian.so" if is_debian else "conda.so").resolve()
        settings += [f"LD_PRELOAD={library}", "HIER_LOG=info", f"HIER_MPI={mode}"]
    launcher = [folder / ("mpiexec.openmpi" if is_debian else "mpiexec"), "--allow-run-as-root", "--mca", "pml", "ob1"]
    command = [*launcher, *flags.split(), "env", *settings, *f"{folder}/{program.command}".split()]
    if program.result_file:
        Path(program.result_file).unlink(missing_ok=True)
    began = time.monotonic()
    ended = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=300)
    seconds = time.monotonic() - began
    is_in_file = program.result_file and ended.returncode == 0
    result = re.search(program.result, Path(program.result_file).read_text() if is_in_file else ended.stdout)
    counts = LAST_LINE.search(ended.stdout)
    if ended.returncode != 0 or not result or (mode and not counts):
        raise SystemExit(f"{command} has failed:\n{ended.stdout[-4000:]}")
    if not counts:
        return Run(seconds, float(result[1]))
    if os.environ.get("VERBOSE"):
        print(mode, seconds, *re.findall(r"\S+ s in \d+ calls of \w+", ended.stdout), counts[0], sep="\n  ")
    non_blocking = sum(map(int, re.findall(r" I\w+ 0 of (\d+)", counts[5])))
    served, passed, alone = map(int, counts.groups()[:3])
    return Run(seconds, float(result[1]), float(counts[4]), served, served + passed - alone - non_blocking)


def compare(name: str, rounds: int, two_hosts: bool) -> None:
    program = PROGRAMS[name]
    runs: dict[str, list[Run]] = defaultdict(list)
    for mode in ["all"] + ["", "auto", "none"] * rounds:
        runs[mode].append(run(program, mode, two_hosts))
    wanted = runs[""][0].result
    worst = max(abs(r.result / wanted - 1) for some in runs.values() for r in some)
    if worst > program.tolerance:
        raise SystemExit(f"{name}: a result differs by {worst:.1g} from that of plain MPI")
    wall = [median(r.seconds for r in runs[mode]) for mode in ("", "auto")]
    inside = [median(r.in_collectives for r in runs[mode]) for mode in ("none", "auto")]
    shares = [runs[mode][0].served / runs[mode][0].calls for mode in ("auto", "all")]
    print(
        f"| {name} | {wall[0]:.2f}, {wall[1]:.2f} | {inside[0]:.3f}, {inside[1]:.3f} "
        f"| {shares[0]:.0%}, {shares[1]:.0%} of {runs['all'][0].calls} | {worst:.0g} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("programs", nargs="*", choices=PROGRAMS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--two-hosts", action="store_true")
    arguments = parser.parse_args()
    print(
        f"\n| {'2x2' if arguments.two_hosts else '1x2'} | Wall time without, with | In collectives without, with ",
        end="",
    )
    print("| Served by default, and with all | Largest difference |\n|---|---|---|---|---|")
    for name in arguments.programs or PROGRAMS:
        compare(name, arguments.rounds, arguments.two_hosts)


if __name__ == "__main__":
    main()
