"""Adds a wheel's compiled extension to an editable install that was made without one."""

import sys
import sysconfig
import zipfile

if __name__ == "__main__":
    with zipfile.ZipFile(sys.argv[1]) as wheel:
        (name,) = (name for name in wheel.namelist() if name.startswith("amp_kit/ops/_cpu."))
        wheel.extract(name, sysconfig.get_path("platlib"))
