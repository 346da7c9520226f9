"""`proofmark explain` on the engine that a gate names, and then on taps files."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

VERIFIER = Path(sys.argv[1]).resolve()
MODEL = Path("specs/fixtures/models/qwen35-micro")
# The model's layers 0 and 2 are recurrent, and 1 and 3 attend. Each mutant has its claim, its
# layer, its part and the phase of its first wrong row.
PLACES = {
    "cpu-query-gate-dropped": ("oracle", 1, "mixer", "prefill"),
    "third-mlp-gain-misplaced": ("oracle", 2, "mlp", "prefill"),
    "frozen-position": ("exact", 1, "mixer", "decode"),
    "frozen-token": ("exact", None, "embed", "decode"),
    "frozen-state-slot": ("exact", 0, "mixer", "decode"),
}
PROJECT = """
format = 1
catalogue = "catalogue"
red_records = "red"
engine = { build = ["true"], binary = "spec.md", inputs = ["spec.md"] }
suites = {}
"""
# The engine is a comparator here, so that any build of it will do. Its oracle needs no pin.
SPEC = """
```toml
format = 1
scope = {{ backends = ["cpu"] }}
model = {{ path = "model", sha256."config.json" = "{config}" }}
workloads = {{ brief = "brief.toml" }}
oracles = {{ transformers = {{ pin = "pin", workload = "brief" }} }}

[comparators.given]
adapter = "proofmark"
version = "{version}"
graphs = true
command = [{engine}]

[runs]
eager = {{ engine = "given", workload = "brief", concurrency = 3, settings = {{ graph = "off" }} }}
graph = {{ engine = "given", workload = "brief", concurrency = 3, settings = {{ graph = "on" }} }}

[[claim]]
id = "exact"
says = "Graphs change no bit."
check = {{ rule = "exact", compare = "logits", runs = ["eager", "graph"] }}
corruptions = ["swapped-token"]

[[claim]]
id = "oracle"
says = "The engine is near the oracle."
check = {{ rule = "distributional", oracle = "transformers", runs = ["graph"] }}
corruptions = ["swapped-token"]
```
"""


def explain(folder, *arguments, python=sys.executable):
    command = [VERIFIER, "explain", "--json", f"--python={python}", *arguments]
    ran = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=False)
    found = json.loads(ran.stdout)
    if "error" in found or ran.returncode != (found["fault"] is not None):
        sys.exit(f"explain gave no verdict, and exited {ran.returncode}: {found}")
    return found


def write_project(folder, mutant):
    shutil.copytree(MODEL, folder / "model")
    shutil.copy("specs/fixtures/workloads/scenarios/brief.toml", folder)
    (folder / "catalogue").mkdir()
    (folder / "proofmark.toml").write_text(PROJECT)
    # The verifier switches off any mutant that it did not choose itself.
    engine = ["env", f"PROOFMARK_MUTANT={mutant}"]
    engine += [f"PROOFMARK_FIRED={os.environ.get('PROOFMARK_FIRED', os.devnull)}"]
    engine += [os.environ["PROOFMARK_ENGINE"]]
    spec = SPEC.format(
        config=hashlib.sha256((MODEL / "config.json").read_bytes()).hexdigest(),
        version=tomllib.loads(Path("Cargo.toml").read_text())["workspace"]["package"]["version"],
        engine=", ".join(map(json.dumps, engine)),
    )
    (folder / "spec.md").write_text(spec)


def check_engine(folder):
    mutant = os.environ.get("PROOFMARK_MUTANT", "")
    write_project(folder, mutant)
    # An exact claim must be explained with no Python at all.
    is_exact = PLACES.get(mutant, [None])[0] == "exact"
    found = explain(folder, "spec.md", python="absent" if is_exact else sys.executable)
    if fault := found["fault"]:
        place = (fault["claim"], found["layer"], found["part"], fault["phase"])
        if place == PLACES.get(mutant):
            sys.exit(f"explain blamed the mutant's own part: {fault}")
        sys.exit(f"explain blamed an unexpected place: {fault}")
    if [len(run["places"]) for run in found["compared"]] != [10]:
        sys.exit(f"explain left some places out: {found}")


def main():
    with tempfile.TemporaryDirectory() as name:
        check_engine(Path(name))
        # No engine has a part in these, and torch is slow to import, so scratch builds skip them.
        if "target/proofmark/builds" not in os.environ["PROOFMARK_ENGINE"]:
            import taps_files

            taps_files.check(Path(name), explain)
    print("explain blamed no healthy part")


if __name__ == "__main__":
    main()
