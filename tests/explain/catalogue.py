"""Runs `explain` on each numeric mutant that the default suite or the layers spec names.

Usage: python catalogue.py VERIFIER BACKEND JOBS

The right place is the first whose figures differ from the healthy engine's. A mutant is above the
noise if a claim against the oracle's outputs kills it, and must then be blamed at that place. One
that only `ops` kills may go unseen there, but may never be blamed on a place that it leaves alone.
"""

import json
import re
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

VERIFIER, BACKEND, JOBS = sys.argv[1:]
RULES = ["precise", "distributional", "layers", "ops"]
# A layers claim runs freely, so a fault that changes a token moves every figure.
STATED_PLACES = {"third-mlp-gain-misplaced": "mlp 2"}


def read_spec(path):
    return tomllib.loads("".join(re.findall(r"```toml\n(.*?)```", Path(path).read_text(), re.S)))


def killers():
    """By mutant: the rank of its sharpest rule, and the spec and the claim that have it."""
    project = tomllib.loads(Path("proofmark.toml").read_text())
    files = [tomllib.loads(it.read_text()) for it in Path(project["catalogue"]).glob("*.toml")]
    mutants = {it["id"] for file in files for it in file["mutant"] if BACKEND in it["backends"]}
    found = {}
    for path in [*project["suites"]["default"], "specs/models/layers.md"]:
        spec = read_spec(path) if path.endswith(".md") else {}
        for claim in spec.get("claim", []):
            rule = claim["check"]["rule"]
            if rule in RULES and BACKEND in claim.get("backends", spec["scope"]["backends"]):
                killer = (RULES.index(rule), path, None if rule == "ops" else claim["id"])
                for mutant in mutants.intersection(claim["kills"]):
                    found[mutant] = min(found.get(mutant, killer), killer, key=lambda it: it[0])
    return dict(sorted(found.items()))


def explain(spec, claim, mutant=None):
    command = [VERIFIER, "explain", spec, "--json", f"--python={sys.executable}"]
    command += [f"--backend={BACKEND}"]
    command += [f"--{flag}={it}" for flag, it in [("claim", claim), ("mutant", mutant)] if it]
    found = json.loads(subprocess.run(command, capture_output=True, check=False).stdout)
    if "error" in found:
        sys.exit(f"{' '.join(command)} gave no verdict: {found}")
    return found


def name(place):
    return place["part"] if place["layer"] is None else f"{place['part']} {place['layer']}"


def judge(found, healthy, is_above_the_noise, stated):
    """Whether `explain` is right, and what it did."""
    runs = {run["name"]: run["places"] for run in healthy["compared"]}
    run = found["compared"][-1 if found["fault"] else 0]
    pairs = zip(run["places"], runs[run["name"]], strict=False)
    changed = [place for place, same in pairs if place != same]
    # The choice of a token has no figures, and comes last.
    names = [stated] if stated else [*map(name, changed), "choice"]
    ratio = f" (worst row {changed[0]['worst_ratio']})" if changed else ""
    if found["fault"] is None:
        return not is_above_the_noise, f"unseen; first changes {names[0]}{ratio}"
    if name(found) == names[0]:
        return True, f"right: {names[0]}"
    is_right = name(found) in names and not is_above_the_noise
    return is_right, f"later: {name(found)}; first changes {names[0]}{ratio}"


def main():
    mutants = killers()
    claims = list({killer[1:] for killer in mutants.values()})
    with ThreadPoolExecutor(int(JOBS)) as pool:
        healthy = pool.map(lambda claim: explain(*claim), claims)
        faulty = pool.map(lambda mutant: explain(*mutants[mutant][1:], mutant), mutants)
        healthy = dict(zip(claims, healthy, strict=True))
        wrong = [claim for claim, found in healthy.items() if found["fault"]]
        for (mutant, (rank, *claim)), found in zip(mutants.items(), faulty, strict=True):
            is_right, what = judge(
                found, healthy[tuple(claim)], RULES[rank] != "ops", STATED_PLACES.get(mutant)
            )
            print(f"{mutant:32} {RULES[rank]:15} {what}", flush=True)
            wrong += [] if is_right else [mutant]
    sys.exit(f"explain is wrong about {wrong}" if wrong else 0)


if __name__ == "__main__":
    main()
