"""Shows whether two commits give the same GPU kernels. It needs NVRTC, and no GPU.

For each case of `kernel_corpus.py` it records the ranking with its costs, and each kernel's cubin and launch.

    python tools/compare_kernels.py compare main             # main against the working tree
    python tools/compare_kernels.py compare HEAD~1 HEAD --cases '^(gemm|conv)/' --kernels pingpong --cc 90
    python tools/compare_kernels.py record before.json --best 1
    python tools/compare_kernels.py compare before.json --best 1

`compare` exits with 1 if anything differs. A renamed entry point changes `cubin` and leaves `machine code` alone.
A case that only the later commit can build shows as added. The working tree must build every case.
"""

import argparse
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

ROOT = Path(__file__).resolve().parents[1]
# Generated code names its Python files. With every commit in one folder, unchanged kernels hit the disk cache.
CHECKOUT = ROOT / "build/compare_kernels"

Record = dict[str, dict[str, Any]]


def differences(before: Record, after: Record) -> Iterator[str]:
    """A line for each fact that differs."""
    for name in before | after:
        if name not in before or name not in after:
            yield f"{name}: {'added' if name in after else 'removed'}"
        else:
            yield from _changes(f"{name}:", before[name], after[name])


def _changes(path: str, old: Any, new: Any) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _changes(f"{path} {key}", old.get(key), new.get(key))
    elif old != new:
        yield f"{path} was {json.dumps(old)}, and is {json.dumps(new)}"


def _record_of(side: str | None, filters: list[str]) -> Record:
    """That of a file, of a commit, or with None of the working tree."""
    if side is not None and side.endswith(".json"):
        return dict(json.loads(Path(side).read_text()))
    CHECKOUT.parent.mkdir(exist_ok=True)
    with filelock.FileLock(CHECKOUT.with_suffix(".lock")):
        shutil.rmtree(CHECKOUT, ignore_errors=True)
        if side is None:
            shutil.copytree(ROOT / "src", CHECKOUT / "src", ignore=shutil.ignore_patterns("__pycache__"))
        else:
            archive = subprocess.check_output(["git", "archive", "--end-of-options", side, "src"], cwd=ROOT)
            with tarfile.open(fileobj=io.BytesIO(archive)) as files:
                files.extractall(CHECKOUT, filter="data")
        file = CHECKOUT / "record.json"
        flags = filters if side is None else [*filters, "--lenient"]
        subprocess.run([sys.executable, __file__, "record", file, "--source", CHECKOUT / "src", *flags], check=True)
        return dict(json.loads(file.read_text()))


def _compare(options: argparse.Namespace) -> int:
    given = {name: getattr(options, name) for name in ("cases", "kernels", "cc", "best", "jobs")}
    filters = [f"--{name}={value}" for name, value in given.items() if value is not None]
    before, after = _record_of(options.before, filters), _record_of(options.after, filters)
    lines = list(differences(before, after))
    kernels = sum("cubin" in facts for facts in after.values())
    print(*lines, f"{len(after) - kernels} rankings and {kernels} kernels: {len(lines)} differences", sep="\n")
    return 1 if lines else 0


def _record(options: argparse.Namespace) -> int:
    # A GPU, a tuning file or an option of this machine must not decide the ranking.
    for name in [x for x in os.environ if x.startswith("TILEWRIGHT_") and x != "TILEWRIGHT_CACHE_DIR"]:
        del os.environ[name]
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    sys.meta_path[:] = [x for x in sys.meta_path if "editable" not in type(x).__module__]  # It would win over the path.
    sys.path.insert(0, str(options.source))
    from kernel_record import record

    capabilities = [options.cc] if options.cc else [90, 80]
    entries = record(options.cases, options.kernels, capabilities, options.best, options.jobs, options.lenient)
    if entries is None:
        sys.exit(f"no case matches {options.cases!r}; see tools/kernel_corpus.py")
    options.file.write_text(json.dumps(entries, indent=1) + "\n")
    return 0


def main() -> int:
    filters = argparse.ArgumentParser(add_help=False)
    filters.add_argument("--cases", default="", metavar="REGEX", help="such as ^gemm/ for a family")
    filters.add_argument("--kernels", default="", metavar="REGEX", help="of the names of the kernels to compile")
    filters.add_argument("--cc", type=int, help="one compute capability, in place of 90 and 80")
    filters.add_argument("--best", type=int, metavar="N", help="compile only the first N kernels of each ranking")
    filters.add_argument("--jobs", type=int, metavar="N", help="processes; by default one for each core")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)

    record = commands.add_parser("record", parents=[filters], help="write the record of the working tree")
    record.add_argument("file", type=Path)
    record.add_argument("--source", type=Path, default=ROOT / "src", help="the folder that holds the package")
    record.add_argument("--lenient", action="store_true", help="leave out the cases that the package cannot build")
    record.set_defaults(run=_record)
    compare = commands.add_parser("compare", parents=[filters], help="compare two commits or records")
    compare.add_argument("before", help="a commit, or a record's .json file")
    compare.add_argument("after", nargs="?", help="the same; by default the working tree")
    compare.set_defaults(run=_compare)

    options = parser.parse_args()
    try:
        return int(options.run(options))
    except (OSError, subprocess.CalledProcessError) as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    sys.exit(main())
