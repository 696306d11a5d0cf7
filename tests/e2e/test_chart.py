"""What the chart renders and what it refuses. These need helm, but no cluster."""

import json
import re

import pytest
import yaml

from tests.e2e.harness.shell import CHART, CommandError, run

OPENSHIFT = ("--api-versions", "security.openshift.io/v1")
KINDS = "--api-versions=v1/Pod"  # Helm lists kinds only when it has asked a cluster
DIGEST = "sha256:" + "0f" * 32


@pytest.fixture
def render(tools):
    def render(values=None, *options):
        command = (tools / "helm", "template", "gpu-node-agent", CHART, "--namespace=gpu", "--values=-")
        return list(filter(None, yaml.safe_load_all(run(*command, *options, stdin=json.dumps(values or {})))))

    return render


def of_kind(kind, objects):
    return [each for each in objects if each["kind"] == kind]


def pod(objects):
    [daemon_set] = of_kind("DaemonSet", objects)
    return daemon_set["spec"]["template"]


def container(objects):
    [only] = pod(objects)["spec"]["containers"]
    return only


def environment(objects):
    variables = container(objects)["env"]
    by_name = {each["name"]: each.get("value") for each in variables}
    assert len(by_name) == len(variables), "a variable is set twice"
    return by_name


def scc_rules(objects):
    rules = (rule for role in of_kind("Role", objects) for rule in role["rules"])
    return [rule for rule in rules if rule["resources"] == ["securitycontextconstraints"]]


def test_passes_helm_lint(tools):
    run(tools / "helm", "lint", "--strict", CHART)


def test_needs_no_feature_discovery_labels(render):
    spec = pod(render())["spec"]
    assert spec["nodeSelector"] == {"kubernetes.io/os": "linux"}
    assert "affinity" not in spec


def test_can_be_narrowed_to_gpu_nodes(render):
    term = {"matchExpressions": [{"key": "accelerator", "operator": "Exists"}]}
    affinity = {
        "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    }
    spec = pod(render({"nodeSelector": {"pool": "gpu"}, "affinity": affinity}))["spec"]
    assert spec["nodeSelector"] == {"kubernetes.io/os": "linux", "pool": "gpu"}
    assert spec["affinity"] == affinity


def test_settings_become_variables(render):
    settings = {
        "devicePlugin": {"enabled": False},
        "http": {"port": 9500},
        "dra": {"devices": [0, "*T4*"]},
        "injection": {"strategies": ["cdi-annotations", "cdi-cri"]},
        "log": {"format": "json"},
        "tuning": {"rules": [{"devices": [0], "powerLimit": 300}, {"powerLimit": "90%"}]},
    }
    values = {"settings": settings, "kubeletDir": "/var/lib/k0s/kubelet"}
    ours = {name: value for name, value in environment(render(values)).items() if "GPU_AGENT_" in name}
    assert ours == {
        "GPU_AGENT_DEVICE_PLUGIN__ENABLED": "false",
        "GPU_AGENT_DRA__DEVICES": "0,*T4*",
        "GPU_AGENT_HTTP__PORT": "9500",
        "GPU_AGENT_INJECTION__STRATEGIES": "cdi-annotations,cdi-cri",
        "GPU_AGENT_KUBELET__DIR": "/var/lib/k0s/kubelet",
        "GPU_AGENT_LOG__FORMAT": "json",
        "GPU_AGENT_TUNING__RULES": '[{"devices":[0],"powerLimit":300},{"powerLimit":"90%"}]',
    }


def test_kubelet_directory_in_settings_wins(render):
    objects = render({"settings": {"kubelet": {"dir": "/data/kubelet"}}})
    assert environment(objects)["GPU_AGENT_KUBELET__DIR"] == "/data/kubelet"


def test_pod_labels_cannot_break_the_selector(render):
    labels = pod(render({"podLabels": {"team": "ml", "app.kubernetes.io/name": "mine"}}))["metadata"][
        "labels"
    ]
    assert labels["team"] == "ml"
    assert labels["app.kubernetes.io/name"] == "gpu-node-agent"


def test_on_delete_drops_the_rolling_update(render):
    [daemon_set] = of_kind("DaemonSet", render({"updateStrategy": {"type": "OnDelete"}}))
    assert daemon_set["spec"]["updateStrategy"] == {"type": "OnDelete"}


@pytest.mark.parametrize(
    ("image", "reference"),
    [
        (
            {"repository": "registry.example:5000/ml/agent", "tag": "1.10"},
            "registry.example:5000/ml/agent:1.10",
        ),
        ({"repository": "localhost:5000/gpu_agent", "tag": "dev"}, "localhost:5000/gpu_agent:dev"),
        ({"repository": "ml/agent", "tag": "ignored", "digest": DIGEST}, f"ml/agent@{DIGEST}"),
    ],
)
def test_image_reference(render, image, reference):
    assert container(render({"image": image}))["image"] == reference


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"toleration": []}, "toleration"),
        ({"image": {"pulPolicy": "Never"}}, "pulPolicy"),
        ({"image": {"repository": ""}}, "repository"),
        ({"image": {"repository": "registry.example/agent:1.0"}}, "repository"),
        ({"image": {"repository": "https://registry.example/agent"}}, "repository"),
        ({"image": {"repository": "registry.example//agent"}}, "repository"),
        ({"image": {"repository": "registry.example/Agent"}}, "repository"),
        ({"image": {"tag": "1.0+build"}}, "tag"),
        ({"image": {"tag": 1.10}}, "tag"),
        ({"image": {"digest": DIGEST[:-1]}}, "digest"),
        ({"kubeletDir": "var/lib/kubelet"}, "kubeletDir"),
        ({"resources": {"limit": {"memory": "1Gi"}}}, "limit"),
        ({"resources": {"limits": {"memory": "1GB"}}}, "memory"),
        ({"tolerations": [{"key": "gpu", "effect": "NoSchedul"}]}, "effect"),
        ({"extraEnv": [{"name": "PASS_DEVICE_SPECS", "value": True}]}, "value"),
        ({"updateStrategy": {"rollingUpdate": {"maxSurge": 1}}}, "maxSurge"),
        ({"settings": {"injection": {"strategys": ["cdi-cri"]}}}, "strategys"),
        ({"settings": {"injection": {"strategies": ["cdi"]}}}, "strategies"),
        ({"settings": {"http": {"port": "high"}}}, "port"),
    ],
    ids=str,
)
def test_schema_refuses(render, values, named):
    with pytest.raises(CommandError, match=rf"(?s)specifications of the schema.*{named}"):
        render(values)


@pytest.mark.parametrize(
    ("cluster", "scc", "granted"),
    [((), "auto", False), (OPENSHIFT, "auto", True), ((), True, True), (OPENSHIFT, False, False)],
)
def test_scc_follows_the_cluster_unless_told(render, cluster, scc, granted):
    objects = render({"openshift": {"scc": scc}}, *cluster)
    assert [rule["resourceNames"] for rule in scc_rules(objects)] == ([["privileged"]] if granted else [])
    assert ("openshift.io/required-scc" in pod(objects)["metadata"].get("annotations", {})) == granted


@pytest.mark.parametrize(
    ("version", "priority", "quotas"),
    [
        ("v1.33.5-gke.1080000", "system-node-critical", 1),
        ("v1.33.5-gke.1080000", "important", 0),
        ("v1.33.5", "system-node-critical", 0),
    ],
)
def test_gke_gets_the_quota_that_a_system_priority_needs(render, version, priority, quotas):
    objects = render({"priorityClassName": priority}, "--kube-version", version)
    assert len(of_kind("ResourceQuota", objects)) == quotas


@pytest.mark.parametrize(
    ("wanted", "cluster", "quotas"),
    [
        ("auto", "--api-versions=networking.gke.io/v1", 1),
        (True, "--kube-version=1.33.4", 1),
        (False, "--kube-version=v1.33.5-gke.1080000", 0),
    ],
)
def test_the_quota_does_not_depend_on_the_versions_suffix(render, wanted, cluster, quotas):
    objects = render({} if wanted == "auto" else {"gke": {"resourceQuota": wanted}}, cluster)
    assert len(of_kind("ResourceQuota", objects)) == quotas


def test_the_test_pod_can_be_left_out(render):
    assert of_kind("Pod", render({}, KINDS)) != []
    assert of_kind("Pod", render({"test": {"enabled": False}}, KINDS)) == []


@pytest.mark.parametrize("values", [{}, {"startupProbe": None, "gke": None}], ids=["new", "reused values"])
def test_a_slow_start_has_minutes(render, values):
    probe = container(render(values))["startupProbe"]
    assert probe["httpGet"] == {"path": "/healthz", "port": "http"}
    assert probe["periodSeconds"] * probe["failureThreshold"] >= 300


def test_tolerates_the_taint_of_aks_gpu_pools(render):
    assert {"key": "sku", "value": "gpu", "effect": "NoSchedule"} in pod(render())["spec"]["tolerations"]


def extra(*names, value="1"):
    return {"extraEnv": [{"name": name, "value": value} for name in names]}


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        (extra("NODE_NAME"), "repeats NODE_NAME: the chart sets it"),
        (extra("GPU_AGENT_KUBELET__DIR"), "repeats GPU_AGENT_KUBELET__DIR"),
        (extra("MINE", "MINE"), "it is there twice"),
        (extra("GPU_AGENT_HTTP__PORT", value="9500"), "away from port 9400"),
        (extra("GPU_AGENT_HTTP__ADDRESS", value="::1"), "the pod's own address"),
        ({"settings": {"http": {"port": 0}}}, "other than 0"),
        ({"settings": {"http": {"address": "127.0.0.1"}}}, "the pod's own address"),
    ],
    ids=str,
)
def test_variables_with_which_the_pod_cannot_work_are_refused(render, values, reason):
    with pytest.raises(CommandError, match=reason):
        render(values)


def test_the_agent_may_listen_on_the_pods_address_alone(render):
    address = {"name": "GPU_AGENT_HTTP__ADDRESS", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
    agent = container(render({"extraEnv": [address], "settings": {"http": {"port": 9500}}}))
    assert (agent["env"][-1], agent["ports"][0]["containerPort"]) == (address, 9500)


RULES = {"renameByDefault": True, "resources": [{"name": "gpu", "replicas": 4, "devices": [0, "*T4*"]}]}


def volume(objects, name):
    return next((each for each in pod(objects)["spec"]["volumes"] if each["name"] == name), None)


def test_inline_configs_are_text_or_yaml_and_their_edit_restarts_no_pod(render):
    config = {"sharing": {"timeSlicing": RULES}}
    objects = render({"config": {"map": {"a": "# mine\n", "b": config}, "default": "b"}})
    [config_map] = of_kind("ConfigMap", objects)
    assert (config_map["data"]["a"], yaml.safe_load(config_map["data"]["b"])) == ("# mine\n", config)
    assert volume(objects, "configs")["configMap"] == {"name": config_map["metadata"]["name"]}
    assert environment(objects)["GPU_AGENT_CONFIGS__DEFAULT"] == "b"
    assert pod(render({"config": {"map": {"b": ""}, "default": "b"}})) == pod(objects)


def test_a_config_map_of_ones_own_is_mounted_and_none_is_made(render):
    objects = render({"config": {"name": "mine", "fallbackStrategies": ["empty"]}})
    assert (volume(objects, "configs")["configMap"], of_kind("ConfigMap", objects)) == ({"name": "mine"}, [])
    assert environment(objects)["GPU_AGENT_CONFIGS__FALLBACKS"] == "empty"
    assert volume(render(), "configs") is None


@pytest.mark.parametrize(
    ("config", "message"),
    [({"name": "mine"}, "exclude each other"), ({"default": "b"}, "config.map has only: a")],
)
def test_configs_that_contradict_each_other_are_refused(render, config, message):
    with pytest.raises(CommandError, match=message):
        render({"config": {"map": {"a": ""}, **config}})


def test_the_agent_tolerates_the_taints_that_only_it_can_lift(render):
    objects = render({"tolerations": [], "settings": {"readiness": {"startupTaint": "example.com/new"}}})
    keys = [toleration["key"] for toleration in pod(objects)["spec"]["tolerations"]]
    assert keys == ["gpu-node-agent/unhealthy", "gpu-node-agent/rebooting", "example.com/new"]


@pytest.mark.parametrize("config", ["version: v1\n", {"version": "v1"}])
def test_mounts_an_inline_mig_file(render, config):
    objects = render({"mig": {"config": config}})
    [file] = of_kind("ConfigMap", objects)
    assert yaml.safe_load(file["data"]["config.yaml"]) == {"version": "v1"}
    volume = {"name": "mig-config", "configMap": {"name": file["metadata"]["name"]}}
    assert volume in pod(objects)["spec"]["volumes"]
    assert environment(objects)["GPU_AGENT_MIG__CONFIG_FILE"] == "/mig-config/config.yaml"


def test_takes_a_mig_file_from_a_config_map_but_not_both(render):
    volumes = pod(render({"mig": {"configMap": "mine"}}))["spec"]["volumes"]
    assert {"name": "mig-config", "configMap": {"name": "mine"}} in volumes
    with pytest.raises(CommandError, match="exclude each other"):
        render({"mig": {"configMap": "mine", "config": "version: v1"}})


@pytest.mark.parametrize(
    ("values", "granted"),
    [
        ({}, []),
        ({"rbac": {"listPods": True}}, ["pods"]),
        ({"rbac": {"watchPods": True}}, ["pods"]),
        ({"settings": {"metrics": {"podUid": True}}}, []),
        ({"settings": {"dra": {"enabled": True}}}, ["pods"]),
        ({"rbac": {"evictPods": True}}, ["pods/eviction"]),
        ({"settings": {"mig": {"evict": True}}}, ["pods/eviction"]),
    ],
)
def test_grants_rights_over_pods_only_when_asked(render, values, granted):
    [role] = of_kind("ClusterRole", render(values))
    assert [name for rule in role["rules"] for name in rule["resources"] if "pods" in name] == granted


DRA = {"settings": {"dra": {"enabled": True}}}


def cluster_of(release, *versions):
    return "--kube-version", release, *(f"--api-versions=resource.k8s.io/{version}" for version in versions)


@pytest.mark.parametrize(
    ("release", "version"), [("1.32.1", "v1beta1"), ("1.33.0", "v1beta2"), ("1.35.0", "v1")]
)
def test_device_classes_use_the_newest_version_of_the_cluster(render, release, version):
    classes = of_kind("DeviceClass", render(DRA, *cluster_of(release, version)))
    assert [each["metadata"]["name"] for each in classes] == ["gpu.nvidia.com", "mig.nvidia.com"]
    assert {each["apiVersion"] for each in classes} == {f"resource.k8s.io/{version}"}
    assert not any("extendedResourceName" in each["spec"] for each in classes)


@pytest.mark.parametrize(
    ("values", "classes", "rules"),
    [({}, 0, 0), (DRA | {"dra": {"deviceClasses": False}}, 0, 3), ({"rbac": {"dra": True}}, 2, 3)],
)
def test_dra_objects_come_only_when_asked(render, values, classes, rules):
    objects = render(values, *cluster_of("1.34.0", "v1"))
    [role] = of_kind("ClusterRole", objects)
    assert len(of_kind("DeviceClass", objects)) == classes
    assert sum(rule["apiGroups"] == ["resource.k8s.io"] for rule in role["rules"]) == rules


@pytest.mark.parametrize(
    ("values", "release", "message"),
    [
        (DRA, "1.31.0", "Use Kubernetes 1.34"),
        (DRA | {"dra": {"extendedResource": True}}, "1.33.0", "1.34 or later"),
        ({"dra": {"extendedResource": True}}, "1.34.0", "set settings.dra.enabled"),
    ],
)
def test_dra_values_that_cannot_work_are_refused(render, values, release, message):
    with pytest.raises(CommandError, match=message):
        render(values, *cluster_of(release, "v1beta2"))


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        ({}, ["gpu"]),
        ({"dra": {"enabled": True, "devices": ["0"]}}, ["claim", "gpu"]),
        ({"dra": {"enabled": True, "devices": "all"}}, ["claim"]),
        ({"devicePlugin": {"enabled": False}}, []),
    ],
)
def test_helm_test_has_a_pod_for_each_api_that_has_gpus(render, settings, wanted):
    cluster = ("--kube-version=1.32.0", "--api-versions=resource.k8s.io/v1beta1", KINDS)
    objects = render({"settings": settings, "test": {"deviceClass": "mig.nvidia.com"}}, *cluster)
    assert [each["metadata"]["name"].rpartition("-")[2] for each in of_kind("Pod", objects)] == wanted
    requests = [
        each["spec"]["spec"]["devices"]["requests"] for each in of_kind("ResourceClaimTemplate", objects)
    ]
    assert requests == [[{"name": "gpu", "deviceClassName": "mig.nvidia.com"}]] * ("claim" in wanted)


def test_each_pattern_of_a_policy_is_a_literal_which_the_server_compiles_once(render):
    settings = {"computeDomains": {"enabled": True}, "repair": {"enabled": True}}
    policies = of_kind("ValidatingAdmissionPolicy", render({"settings": settings}, "--kube-version=1.34.0"))
    parts = [
        part
        for each in policies
        for key in ("variables", "validations")
        for part in each["spec"].get(key, ())
    ]
    expressions = " ".join(part.get(key, "") for part in parts for key in ("expression", "messageExpression"))
    openings = set(re.findall(r"\.matches\((.)", expressions))
    assert openings
    assert openings <= {'"', "'"}
