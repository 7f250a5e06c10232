"""Generate the Python code and stubs of every .proto file in torchtpuemb/proto."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = Path("torchtpuemb/proto")


def generated_files(root: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in (root / PACKAGE).glob("*_pb2.py*")}


def compile_protos() -> dict[str, bytes]:
    sources = sorted(path.relative_to(ROOT).as_posix() for path in (ROOT / PACKAGE).glob("*.proto"))
    with tempfile.TemporaryDirectory() as output:
        protoc = [sys.executable, "-m", "grpc_tools.protoc", "--proto_path=."]
        result = subprocess.run(
            [*protoc, f"--python_out={output}", f"--pyi_out={output}", *sources], cwd=ROOT
        )
        if result.returncode:
            sys.exit(result.returncode)
        return generated_files(Path(output))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="change nothing, and fail if a file is stale")
    check = parser.parse_args().check

    wanted, present = compile_protos(), generated_files(ROOT)
    stale = sorted(name for name in wanted | present if wanted.get(name) != present.get(name))
    if check and stale:
        sys.exit(f"stale generated files in {PACKAGE}: {', '.join(stale)}; run tools/generate_protos.py")
    for name in stale:
        if name in wanted:
            (ROOT / PACKAGE / name).write_bytes(wanted[name])
        else:
            (ROOT / PACKAGE / name).unlink()


if __name__ == "__main__":
    main()
