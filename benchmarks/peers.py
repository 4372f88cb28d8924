"""Races amp_kit's step and ops against its peers, and writes the results to docs/performance.md."""

import argparse
import os
import site
import subprocess
import sys
import sysconfig
import venv
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
HOME = ROOT / "build" / "peers"
# Installed without their dependencies, of which the optimizers need only these few.
PEERS = [
    "bitsandbytes==0.50.2",
    "colossalai==0.5.0",
    "deepspeed==0.20.3",
    "flashoptim==0.1.4",
    "torch-optimi==0.3.3",
    "torchao==0.18.0",
]
NEEDED = ["hjson", "msgpack", "py-cpuinfo", "pydantic", "einops", "psutil", "ninja", "wheel"]


def enter_own_environment(device: str) -> None:
    """Runs this script again in an environment that adds the peers to the present one."""
    scripts, stamp = HOME / "bin", HOME / "installed"
    environ = os.environ | {
        "PATH": f"{scripts}{os.pathsep}{os.environ['PATH']}",
        "DS_ACCELERATOR": device.partition(":")[0],
        "DS_BUILD_OPS": "0",
        "TORCH_EXTENSIONS_DIR": str(HOME / "extensions"),
    }
    wanted = repr((sys.prefix, PEERS, NEEDED))
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing the peers in {HOME}", file=sys.stderr)
        venv.create(HOME, clear=True, with_pip=True)
        packages = Path(sysconfig.get_path("purelib", vars={"base": HOME}))
        lines = [f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages()]
        (packages / "outer.pth").write_text("".join(lines))
        install = [scripts / "python", "-m", "pip", "install", "--quiet"]
        subprocess.run([*install, *NEEDED], env=environ, check=True)
        subprocess.run(
            [*install, "--no-deps", "--no-build-isolation", *PEERS], env=environ, check=True
        )
        stamp.write_text(wanted)
    raise SystemExit(subprocess.run([scripts / "python", *sys.argv], env=environ).returncode)


def main() -> None:
    import harness
    import page
    import races

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU, if there is one)")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--only", nargs="+", choices=races.RACES, default=list(races.RACES))
    parser.add_argument(
        "--without",
        nargs="+",
        default=[],
        choices=("torch.compile", "torchao", "bitsandbytes", "FlashOptim"),
        help="leave these out: the first two compile for minutes",
    )
    parser.add_argument("--no-install", action="store_true", help="race the peers that are here")
    parser.add_argument("--no-write", action="store_true", help="only print the tables")
    args = harness.parse(parser)
    device = args.device
    if not args.no_install and Path(sys.prefix).resolve() != HOME.resolve():
        enter_own_environment(str(device))
    for name in args.only:
        race = races.RACES[name]
        if field := races.FIELDS.get(name):
            kept = {who: x for who, x in field.items() if not who.startswith(tuple(args.without))}
            race = partial(race, entrants=kept)
        result = race(device, args.rounds)
        print(page.markdown(result, device), flush=True)
        if not args.no_write:
            page.write(ROOT / "docs" / "performance.md", name, result, device)


if __name__ == "__main__":
    main()
