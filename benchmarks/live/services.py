"""The operator with 200 InferenceServices. KUBECONFIG must name a throwaway cluster that has the CRD and no
operator. It needs no node: what is measured is the operator's work, and the pods may stay pending."""

import json
import os
import subprocess
import time

from benchmarks.support import processes

COUNT, QUIET_S = 200, 60


def _kubectl(*words: str, given: str = "") -> str:
    return subprocess.run(["kubectl", *words], input=given, capture_output=True, text=True, check=True).stdout


def _objects(kinds: str) -> list[dict[str, dict[str, object]]]:
    return list(json.loads(_kubectl("get", kinds, "-n", "many", "-o", "json"))["items"])


def _versions() -> set[object]:
    written = _objects("tcsvc,deployments,services,serviceaccounts,roles,rolebindings,pdb")
    return {(each["metadata"]["uid"], each["metadata"]["resourceVersion"]) for each in written}


def main() -> None:
    if "KUBECONFIG" not in os.environ:
        raise SystemExit(__doc__)
    kind = {"apiVersion": "serving.tailcut.dev/v1alpha1", "kind": "InferenceService"}
    spec = {
        "model": "m",
        "pod": {"nodeSelector": {"no": "node"}},
        "router": {"pod": {"nodeSelector": {"no": "node"}}},
    }
    items = [kind | {"metadata": {"name": f"s{number}"}, "spec": spec} for number in range(COUNT)]
    _kubectl("create", "namespace", "many")
    try:
        flags = "--image=none", "--torch-image=none", "--namespace=many"
        with processes.started(*processes.TAILCUT, "operator", *flags, port=0) as operator:
            started_at = time.monotonic()
            _kubectl(
                "create",
                "-n",
                "many",
                "-f",
                "-",
                given=json.dumps({"apiVersion": "v1", "kind": "List", "items": items}),
            )
            while sum("Unschedulable" in str(service.get("status")) for service in _objects("tcsvc")) < COUNT:
                time.sleep(3)
            print(f"{COUNT} services converged in {time.monotonic() - started_at:.0f} s.", flush=True)
            time.sleep(QUIET_S)
            before, cpu_s = _versions(), operator.cpu_s()
            time.sleep(QUIET_S)
            busy, changed = (operator.cpu_s() - cpu_s) / QUIET_S, len(_versions() - before)
            print(
                f"Then, in {QUIET_S} s: {changed} objects changed, {busy:.0%} of a "
                f"core, {operator.memory_mb():.0f} MB."
            )
    finally:
        _kubectl("delete", "namespace", "many", "--wait=false")


if __name__ == "__main__":
    main()
