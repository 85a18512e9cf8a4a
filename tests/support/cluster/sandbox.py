"""Runs a command in namespaces of its own, with no route out. All that it starts ends with it."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from chiasm.models.checkpoint import Checkpoint
from chiasm.settings import DEFAULT_MODEL

TOOLS = "unshare ip bwrap etcd kube-apiserver kube-controller-manager kube-scheduler kubectl helm".split()  # noqa: SIM905
_FOLDER = "CHIASM_SANDBOX"


def is_inside():
    return _FOLDER in os.environ


def folder():
    return Path(os.environ[_FOLDER])


def main():

    if missing := [tool for tool in TOOLS if not shutil.which(tool)]:
        print(f"There is no test cluster without {', '.join(missing)}. `make tools` installs most of them.")
        return 1 if os.environ.get("CI") else 0
    with tempfile.TemporaryDirectory(prefix="chiasm-") as scratch:
        Path(scratch, "smolvlm").symlink_to(Checkpoint.open(DEFAULT_MODEL).folder)
        environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        environment |= {_FOLDER: scratch, "KUBECONFIG": f"{scratch}/kubeconfig", "PYTHONPATH": str(Path.cwd())}
        namespaces = ["--user", "--map-root-user", "--net", "--mount", "--pid", "--kill-child", "--mount-proc"]
        # The shell is the first process, and reaps orphans.
        return subprocess.call(
            ["unshare", *namespaces, "sh", "-c", '"$@"; exit $?', "sh", *sys.argv[1:]], env=environment
        )


if __name__ == "__main__":
    sys.exit(main())
