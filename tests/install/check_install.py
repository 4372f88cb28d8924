"""Installs amp_kit as a user would, each way in a new environment, and runs it there."""

import argparse
import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[2]
SOURCES = "amp_kit/ops/cuda/sources"
NO_COMPILER = "no-such-compiler"
# After the README's example, in the same process.
EPILOGUE = """
import sys
from amp_kit.ops.cuda.program import sources
assert amp_kit.__file__.startswith(sys.prefix), amp_kit.__file__
assert not opt.last_step.skipped and opt.last_step.grad_norm > 0
assert b"__global__" in sources()[0] and "rules/adam.h" in sources()[1]
"""
FACTORY = """
import torch

def build():
    batches = [(torch.randn(8, 64), torch.randn(8, 64))]
    return torch.nn.Linear(64, 64), torch.nn.MSELoss(), batches
"""


class Environment:
    """Borrows this Python's torch, which is large. pip has to bring everything else."""

    def __init__(self, folder):
        self.folder, self.prefix = folder, folder / "venv"
        venv.create(self.prefix, symlinks=os.name != "nt")
        paths = sysconfig.get_paths(vars={"base": self.prefix, "platbase": self.prefix})
        self.scripts = Path(paths["scripts"])
        # Outside the environment, so that pip never uninstalls anything through a link.
        borrowed = folder / "borrowed"
        borrowed.mkdir()
        for path in installed_paths("torch"):
            (borrowed / path.name).symlink_to(path)
        Path(paths["purelib"], "borrowed.pth").write_text(f"{borrowed}\n")

    def run(self, *command, check=True, **variables):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("AMP_KIT", "PYTHON"))}
        done = subprocess.run(
            command, cwd=self.folder, env=inherited | variables, capture_output=True, text=True
        )
        if check and done.returncode:
            sys.exit(f"{done.stdout}{done.stderr}\nFailed: {' '.join(map(str, command))}")
        return done

    def pip(self, *arguments, **options):
        python = shutil.which("python", path=self.scripts)
        return self.run(sys.executable, "-m", "pip", "--python", python, *arguments, **options)

    def install(self, what, **options):
        return self.pip("install", "--no-compile", what, **options)

    def script(self, name, *arguments):
        return self.run(shutil.which(name, path=self.scripts), *arguments)

    def sdist(self):
        code = "import os, sys, scikit_build_core.build as b; os.chdir(sys.argv[1]); "
        self.run(sys.executable, "-c", code + "b.build_sdist(sys.argv[2])", ROOT, self.folder)
        return next(self.folder.glob("*.tar.gz"))

    def wheel(self, **options):
        self.pip("wheel", "--no-deps", self.sdist(), **options)
        return next(self.folder.glob("*.whl"))


def installed_paths(name, extras=()):
    """The entries of site-packages that hold a distribution and all that it requires."""
    distribution = importlib.metadata.distribution(name)
    tops = {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}
    paths = {Path(distribution.locate_file(top)) for top in tops}
    for needed in map(Requirement, distribution.requires or ()):
        if not needed.marker or any(needed.marker.evaluate({"extra": x}) for x in ("", *extras)):
            paths |= installed_paths(needed.name, needed.extras)
    return paths


def check_contents(wheel, extensions):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    built = {name for name in names if name.startswith("amp_kit/ops/_cpu.")}
    assert len(built) == extensions, built
    expected = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("amp_kit/**/*.py")}
    for path in (ROOT / "kernels").rglob("*.h"):
        if path.parent.name != "cpu":
            expected.add(f"{SOURCES}/{path.relative_to(ROOT / 'kernels').as_posix()}")
    expected.add(f"{SOURCES}/kernels.cu")
    differences = names ^ (expected | built | {"amp_kit/py.typed"})
    assert not differences, f"missing from the wheel, or needless in it: {sorted(differences)}"


def check_use(env, backend):
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[1]
    (env.folder / "example.py").write_text(example + EPILOGUE, "utf-8")
    # With "always", a warning that is repeated shows as many.
    warned = env.script("python", "-W", "always::UserWarning", "example.py").stderr
    info = json.loads(env.script("amp-kit", "info", "--json").stdout)
    assert info["cpu"]["backend"] == backend, info
    if backend == "native":
        assert "Warning" not in warned, warned
    else:
        reason = info["cpu"]["fallback_reason"]
        assert "compiler" in reason and "reinstall" in reason, reason
        assert warned.count("Warning:") == 1 and reason in warned, warned

    (env.folder / "small.py").write_text(FACTORY)
    bench = env.script("amp-kit", "bench", "--model", "small:build", "--steps", "2")
    assert "samples/s" in bench.stdout, bench.stdout
    return "Python {python}, torch {torch}".format(**info["versions"]) + f", {backend} backend"


def from_wheel(env, wheel):
    check_contents(wheel, extensions=1)
    env.install(wheel, CXX=NO_COMPILER)  # it has its kernels, and must not need one
    return check_use(env, "native")


def wheel_from_sdist(env):
    return from_wheel(env, env.wheel())


def from_git(env):
    """Installs the last commit."""
    env.install(f"git+{ROOT.as_uri()}")
    return check_use(env, "native")


def from_git_without_compiler(env):
    env.install(f"git+{ROOT.as_uri()}", CXX=NO_COMPILER)
    return check_use(env, "reference")


def no_compiler(env):
    env.install(env.sdist(), CXX=NO_COMPILER)
    return check_use(env, "reference")


def failing_compiler(env):
    """It passes CMake's tests, and then fails on the extension."""
    flags = "-DPyObject=@"
    refused = env.install(env.sdist(), CXXFLAGS=flags, AMP_KIT_BACKEND="native", check=False)
    assert refused.returncode and "CMake build failed" in refused.stdout + refused.stderr, refused
    wheel = env.wheel(CXXFLAGS=flags)
    check_contents(wheel, extensions=0)
    env.install(wheel)
    return check_use(env, "reference")


WAYS = {
    "wheel": wheel_from_sdist,
    "git": from_git,
    "git-no-compiler": from_git_without_compiler,
    "no-compiler": no_compiler,
    "failing-compiler": failing_compiler,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "ways",
        nargs="*",
        default=list(WAYS),
        help=f"{', '.join(WAYS)} (default: all), or the path of a wheel that is already built",
    )
    ways = parser.parse_args().ways
    for way in ways:
        if way not in WAYS and not (way.endswith(".whl") and Path(way).is_file()):
            parser.error(f"{way!r} is neither a wheel nor one of {', '.join(WAYS)}")
    for way in ways:
        with tempfile.TemporaryDirectory() as folder:
            env = Environment(Path(folder).resolve())
            found = WAYS[way](env) if way in WAYS else from_wheel(env, Path(way).resolve())
        print(f"{way}: works with {found}", flush=True)


if __name__ == "__main__":
    main()
