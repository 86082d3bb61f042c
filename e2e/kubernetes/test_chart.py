"""The chart's values, and what a service mounts."""

import json
import shutil

import yaml
from cluster import manifest, until
from commands import FIXTURES, ROOT
from stack import SHORT


def foreign_crd(group, kind, plural, version):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    versions = [{"name": version, "served": True, "storage": True, "schema": schema}]
    spec = {
        "group": group,
        "scope": "Namespaced",
        "names": {"kind": kind, "plural": plural},
        "versions": versions,
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": spec,
    }


def test_keys_a_workers_key_and_a_predictor_come_from_secrets_and_a_config_map(cluster):
    keys = "keys: [{key: secret-of-web, tenant: web}]"
    cluster.kubectl(
        "create", "secret", "generic", "keys", f"--from-literal=keys.yaml={keys}", "--from-literal=key=inner"
    )
    spec = {
        "engine": {"type": "sim", "apiKeySecret": "keys"},
        "router": {"apiKeysSecret": "keys", "requestLog": True},
        "predictor": {"configMap": "lengths"},
        "networkPolicy": True,
    }
    cluster.apply(manifest("locked", **spec))
    cluster.ready("locked")
    [router] = cluster.pods("locked", "router")
    until(lambda: cluster.condition("locked", "PredictorHealthy").get("status") == "False")
    assert "UNAUTHENTICATED" in cluster.call("locked", SHORT)["error"]
    assert cluster.call("locked", SHORT, headers={"authorization": "Bearer secret-of-web"})["whole"]

    cluster.kubectl("create", "configmap", "lengths", f"--from-file={FIXTURES / 'predictor-v1'}")
    cluster.kubectl(
        "patch",
        "secret",
        "keys",
        "-p",
        json.dumps({"stringData": {"keys.yaml": keys.replace("of-web", "renewed")}}),
    )
    cluster.kubectl("annotate", "pod", router, "touched=1")  # or the kubelet takes up to a minute to notice
    until(lambda: "given" in cluster.condition("locked", "PredictorHealthy")["message"], 180)
    until(lambda: cluster.call("locked", SHORT, headers={"authorization": "Bearer secret-renewed"})["whole"])
    lines = [json.loads(line) for line in cluster.kubectl("logs", router).splitlines()]
    assert ("web" in {line.get("tenant") for line in lines}, "secret-" in str(lines)) == (True, False)
    assert list(cluster.pods("locked", "router")) == [router]


def test_an_endpoints_keys_close_every_address_and_a_revoked_key_stops_despite_a_mistake(cluster):
    def write_keys(*entries):
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "clients"}}
        cluster.apply(secret | {"stringData": {"keys.yaml": json.dumps({"keys": entries})}})

    def is_answered(address, key=""):
        return cluster.call(address, SHORT, headers={"authorization": f"Bearer {key}"}).get("whole", False)

    web, jobs = ({"key": f"secret-of-{name}", "tenant": name} for name in ("web", "jobs"))
    write_keys(web, jobs)
    service = manifest("inner", pools=[{"name": "all", "minReplicas": 1}])
    service["metadata"]["labels"] = {"guarded": "yes"}
    spec = {"selector": {"matchLabels": {"guarded": "yes"}}, "router": {"apiKeysSecret": "clients"}}
    endpoint = service | {"kind": "InferenceEndpoint", "metadata": {"name": "outer"}, "spec": spec}
    cluster.apply(endpoint, service)
    cluster.ready("inner")
    cluster.ready("outer", "tcep")
    until(lambda: cluster.condition("outer", "KeysEnforced", "tcep").get("status") == "True")
    for address in ("inner", "outer"):
        assert (is_answered(address), is_answered(address, jobs["key"])) == (False, True)
    [worker] = cluster.pods("inner")
    assert "simulated" not in cluster.fetch(worker, 8000, "v1/models")

    write_keys(web | {"maxToken": 5})
    cluster.kubectl("annotate", "pods", "--all", "touched=1")  # or the kubelet takes up to a minute to notice
    until(lambda: "keys.0.maxToken" in cluster.condition("outer", "KeysValid", "tcep")["message"], 180)
    assert (is_answered("outer", jobs["key"]), is_answered("outer", web["key"])) == (False, True)
    assert "BadKeys" in cluster.kubectl("get", "events")
    cluster.kubectl("delete", "tcep/outer", "tcsvc/inner")
    until(lambda: "tailcut-worker-key" not in cluster.kubectl("get", "secrets"))


def test_one_namespace_beside_kserve_with_monitoring_and_restrictions_then_uninstall(cluster, tmp_path):
    others = [
        foreign_crd("serving.kserve.io", "InferenceService", "inferenceservices", "v1beta1"),
        foreign_crd("monitoring.coreos.com", "ServiceMonitor", "servicemonitors", "v1"),
        foreign_crd("monitoring.coreos.com", "PrometheusRule", "prometheusrules", "v1"),
    ]
    cluster.apply(*others)
    cluster.kubectl("wait", "--for=condition=Established", "crd", "--all")
    crd = "inferenceservices.serving.tailcut.dev"
    later = shutil.copytree(ROOT / "charts/tailcut", tmp_path / "chart")
    (later / "files/crd.yaml").write_text(
        (later / "files/crd.yaml").read_text().replace("Name of the pool", "Renamed")
    )
    monitoring = [f"monitoring.{part}=true" for part in ("serviceMonitor", "alerts", "dashboard")]
    try:
        cluster.upgrade(
            f"watchNamespace={cluster.namespace}",
            "allow.customImages=false",
            "monitoring.labels.a=b",
            *monitoring,
            chart=later,
        )
        assert "Renamed" in str(cluster.get("crd", crd))
        assert cluster.namespace not in cluster.kubectl("get", "clusterroles")
        cluster.apply(manifest("scoped"), manifest("mine", engine={"image": "example.test/mine:1"}))
        cluster.ready("scoped")
        assert ("forbids" in cluster.condition("mine", "Ready")["message"], cluster.children("mine")) == (
            True,
            [],
        )

        labels = cluster.get("servicemonitor", "tailcut-tailcut")["spec"]["selector"]["matchLabels"]
        [scraped] = cluster.get("services", "-l", ",".join(map("=".join, labels.items())))["items"]
        assert scraped["spec"]["ports"][0]["name"] == "admin"
        assert "TailcutObjectiveMissed" in yaml.safe_dump(cluster.get("prometheusrule", "tailcut-tailcut"))
        [dashboard] = cluster.get("configmap", "-l", "grafana_dashboard=1,a=b")["items"]
        assert json.loads(dashboard["data"]["tailcut.json"])["panels"]

        cluster.helm("uninstall", "tailcut", "--wait")
        assert (cluster.get("tcsvc", "scoped")["spec"]["model"], cluster.call("scoped", SHORT)["whole"]) == (
            "simulated",
            True,
        )
    finally:
        cluster.upgrade()
        cluster.kubectl("delete", "crd", *(other["metadata"]["name"] for other in others))
