"""What the Helm chart renders. test_cluster.py installs it."""

import shutil
from contextlib import closing
from http.client import HTTPConnection

import numpy as np
import pytest
import torch
from deployment import CHART, MONITORING, in_source_tree, output, parse_yaml, read_yaml
from harness import FREE_PORTS, ROOT, Server, reserve_address, run
from links import OPEN, Rings, frame, invite
from regions import SharedFile, connect, shared_input
from spans import Collector, Parent

import rondo

pytestmark = in_source_tree

MODELS = "models.volume.persistentVolumeClaim.claimName=models"
TRAINING = ["training.enabled=true", "replicas=1"]
PUBLISHING = [*TRAINING, "training.publishing=true", "models.writable=true"]
CLIENT = ["clients.containers[0].name=app", "clients.containers[0].image=app"]
CHECKPOINTS = "training.checkpoints.persistentVolumeClaim.claimName"


@pytest.fixture
def template(tool):
    tool("yq")
    return lambda *values: [tool("helm"), "template", "a", CHART, *(f"--set={v}" for v in values)]


@pytest.fixture
def render(template):
    return lambda *values: {
        f"{own['kind']}/{own['metadata']['name']}": own
        for own in parse_yaml(output(*template(MODELS, *values)))
    }


def pod_of(objects):
    return objects["Deployment/a-rondo"]["spec"]["template"]["spec"]


def test_the_default_takes_a_gpu_and_the_default_image(render):
    pod = pod_of(render("resources.limits.memory=8Gi", "tolerations[0].key=spot"))
    (container,) = pod["containers"]
    assert f"`cuda` | `{container['image']}`" in output(ROOT / "dev", "variants")
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 1, "memory": "8Gi"}
    assert [own["key"] for own in pod["tolerations"]] == ["spot", "nvidia.com/gpu"]
    assert "--devices=cuda" in container["args"]


def test_affinity_ties_a_client_to_a_pod(render):
    for values, want in (([], "None"), (["service.affinity=true"], "ClientIP")):
        assert render(*values)["Service/a-rondo"]["spec"]["sessionAffinity"] == want


def test_an_init_container_has_the_models_beside_its_own_mounts(render):
    own = ["image=fetch", "volumeMounts[0].name=keys", "volumeMounts[0].mountPath=/keys"]
    (first,) = pod_of(render(*(f"models.initContainer.{key}" for key in own)))["initContainers"]
    assert [mount["mountPath"] for mount in first["volumeMounts"]] == ["/models", "/keys"]


def test_the_cpu_variant_asks_for_nothing_of_a_gpu(render):
    assert "nvidia" not in str(render("variant=cpu", "gpu.runtimeClassName=nvidia"))


def test_the_server_takes_the_flags_that_the_chart_gives(render, small_models):
    pod = pod_of(render("variant=cpu", "server.maxSequences=2000000"))
    flags = [flag.replace("$(CPU_REQUEST)", "1") for flag in pod["containers"][0]["args"]]
    with Server(
        small_models, *flags, f"--models={small_models}", *FREE_PORTS, "--log-format=text"
    ) as server:
        assert server.metric("rondo_slots") == 2000000


@pytest.mark.parametrize("values", [[], ["training=null", "models.writable=null", "clients=null"]])
def test_nothing_trains_or_is_writable_by_default_or_with_older_values(render, values):
    (container,) = pod_of(render(*values))["containers"]
    assert container["volumeMounts"] == [
        {"name": "models", "mountPath": "/models", "readOnly": True}
    ]
    assert not [flag for flag in container["args"] if "--allow" in flag or "checkpoints" in flag]


def test_a_pod_trains_and_publishes_within_its_writable_mounts(render, small_models, tmp_path):
    several = ["replicas=2", "service.affinity=true"]
    pod = pod_of(render("variant=cpu", *PUBLISHING, *several, f"{CHECKPOINTS}=saved"))
    (container,) = pod["containers"]
    claims = {own["name"]: own["persistentVolumeClaim"]["claimName"] for own in pod["volumes"]}
    flags = [flag.replace("$(CPU_REQUEST)", "1") for flag in container["args"]]
    for mount in container["volumeMounts"]:
        assert not mount.get("readOnly")
        folder = tmp_path / claims[mount["name"]]
        flags = [flag.replace(f"={mount['mountPath']}", f"={folder}") for flag in flags]
    shutil.copytree(small_models, tmp_path / "models")
    with (
        Server(tmp_path / "models", *flags, "--log-format=text") as server,
        rondo.Client(server.address) as client,
        client.create_trainer("lstm", rondo.Optimizer(kind="sgd")) as trainer,
    ):
        trainer.step(torch.ones(2, 1, 3), dy=torch.ones(2, 1, 5))
        trainer.save_checkpoint("first")
        assert trainer.publish() == 2
    assert (tmp_path / "saved/first.safetensors").exists()
    assert (tmp_path / "models/lstm/2/model.safetensors").exists()


def test_a_client_in_the_pod_has_the_socket_and_no_shared_memory_by_default(render):
    own = ["env[0].name=OWN", "volumeMounts[0].name=keys", "volumeMounts[0].mountPath=/keys"]
    pod = pod_of(render(*CLIENT, *(f"clients.containers[0].{key}" for key in own)))
    server, client = pod["containers"]
    assert [mount["mountPath"] for mount in client["volumeMounts"]] == ["/run/rondo", "/keys"]
    assert [variable["name"] for variable in client["env"]] == ["RONDO_SERVER", "OWN"]
    assert client["securityContext"] == server["securityContext"]
    assert "--allow-shared-memory" not in server["args"]


def test_a_client_in_the_pod_shares_memory_over_the_socket(render, small_models, socket_path):
    pod = pod_of(render("variant=cpu", *CLIENT, "clients.sharedMemory=256Mi"))
    server, client = pod["containers"]
    volumes = {own["name"]: own.get("emptyDir") for own in pod["volumes"]}
    assert all(mount in server["volumeMounts"] for mount in client["volumeMounts"])
    assert {mount["mountPath"]: volumes[mount["name"]] for mount in client["volumeMounts"]} == {
        "/run/rondo": {},
        "/dev/shm": {"medium": "Memory", "sizeLimit": "256Mi"},
    }

    def here(text):
        text = text.replace("$(CPU_REQUEST)", "1").replace("[::]:50051", "127.0.0.1:0")
        return text.replace("/run/rondo", str(socket_path.parent))

    x, flags = np.ones((2, 1, 3), "f"), map(here, server["args"])
    with (
        Server(small_models, *flags, f"--models={small_models}", "--log-format=text") as running,
        connect(here(client["env"][0]["value"])) as local,
        SharedFile(x.nbytes) as memory,
    ):
        memory.register(local).write(x)
        y = local.infer("lstm", [shared_input("x", x, memory.key)]).as_numpy("y")
        assert np.array_equal(y, running.call("forward", "lstm", {"x": x})["y"])
        with Rings(invite(here(client["env"][0]["value"]))) as link:
            link.write(frame(1, OPEN))
            assert np.allclose(link.feed(1, "lstm", 0, x[:, 0]), y[:, 0], rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("values", [[], ["http=null"]])
def test_http_is_off_by_default_and_with_older_values(render, values):
    assert "http" not in str(render(*values))


@pytest.mark.parametrize(("values", "protocol"), [([], "http"), (["access.tlsSecret=a"], "https")])
def test_both_services_lead_to_the_port_of_http(render, values, protocol):
    objects = render("http.enabled=true", "http.port=80", *values)
    (container,) = pod_of(objects)["containers"]
    assert "--http-listen=[::]:8000" in container["args"]
    assert {"name": "http", "containerPort": 8000} in container["ports"]
    for service, own in (("", {"port": 80, "targetPort": "http"}), ("-headless", {"port": 8000})):
        ports = objects[f"Service/a-rondo{service}"]["spec"]["ports"]
        assert {"name": "http", "appProtocol": protocol, **own} in ports


def test_a_pod_serves_http_to_the_allowed_origins_alone(render, small_models):
    origins = "http.allowedOrigins={https://a.example,http://b.example:3000}"
    (container,) = pod_of(render("variant=cpu", "http.enabled=true", origins))["containers"]
    address = reserve_address()
    flags = [flag.replace("$(CPU_REQUEST)", "1") for flag in container["args"]]
    flags = [flag.replace("[::]:8000", address) for flag in flags]

    def status(origin):
        with closing(HTTPConnection(address, timeout=120)) as connection:
            connection.request("GET", "/v1/models", headers={"Origin": origin})
            return connection.getresponse().status

    with Server(small_models, *flags, f"--models={small_models}", "--log-format=text"):
        assert status("https://a.example") == status("http://b.example:3000") == 200
        assert status("https://c.example") == 403


@pytest.mark.parametrize("values", [[], ["tracing=null"]])
def test_tracing_is_off_by_default_and_with_older_values(render, values):
    assert "otlp" not in str(render(*values)).lower()


def test_a_pod_sends_its_spans_under_its_own_name(render, small_models):
    with Collector() as collector:
        values = [f"tracing.endpoint={collector.url}", "tracing.ratio=0.0"]
        (container,) = pod_of(render("variant=cpu", *values))["containers"]
        assert container["env"][1]["valueFrom"] == {"fieldRef": {"fieldPath": "metadata.name"}}
        flags = [flag.replace("$(CPU_REQUEST)", "1") for flag in container["args"]]
        flags = [flag.replace("$(POD_NAME)", "a-pod") for flag in flags]
        x, parent = {"x": torch.ones(2, 1, 3)}, Parent()
        with Server(small_models, *flags, f"--models={small_models}", "--log-format=text") as own:
            own.call("forward", "lstm", x)
            own.call("forward", "lstm", x, f"--traceparent={parent}")
            (span,) = collector.requests(parent)
        assert len(collector.spans) == 4
    assert (span.resource["service.name"], span.resource["k8s.pod.name"]) == ("a-rondo", "a-pod")


def test_the_collectors_secrets_reach_the_server(render):
    values = ["endpoint=https://c:4317", "headersSecret=keys", "authoritySecret=roots"]
    pod = pod_of(render(*(f"tracing.{value}" for value in values)))
    (container,) = pod["containers"]
    source = {"secretKeyRef": {"name": "keys", "key": "headers"}}
    assert {"name": "OTEL_EXPORTER_OTLP_HEADERS", "valueFrom": source} in container["env"]
    assert {"name": "collector", "secret": {"secretName": "roots"}} in pod["volumes"]
    assert "/secrets/collector" in [mount["mountPath"] for mount in container["volumeMounts"]]
    assert "--otlp-ca=/secrets/collector/ca.crt" in container["args"]


def test_the_service_takes_both_ip_families_and_the_headless_one_lists_each_pod_once(render):
    objects = render()
    assert objects["Service/a-rondo"]["spec"]["ipFamilyPolicy"] == "PreferDualStack"
    assert "ipFamilyPolicy" not in objects["Service/a-rondo-headless"]["spec"]


def test_the_grace_period_outlasts_the_pause_and_the_drain(render):
    pod = pod_of(render("server.drainSeconds=100", "server.preStopSeconds=20"))
    assert pod["terminationGracePeriodSeconds"] > 120


def test_the_autoscaler_owns_the_replicas_and_reads_the_adapters_metrics(render):
    objects = render("autoscaling.enabled=true", "autoscaling.slotPercent=55")
    assert "replicas" not in objects["Deployment/a-rondo"]["spec"]
    metrics = [own["pods"] for own in objects["HorizontalPodAutoscaler/a-rondo"]["spec"]["metrics"]]
    targets = {own["metric"]["name"]: own["target"]["averageValue"] for own in metrics}
    assert targets == {"rondo_slot_use_ratio": "550m", "rondo_queue_mean_seconds": "5m"}
    rules = read_yaml(MONITORING / "adapter-values.yaml")["rules"]["custom"]
    assert {rule["name"]["as"] for rule in rules} == targets.keys()


def test_the_service_monitor_finds_each_pod_once(render):
    objects = render("serviceMonitor.enabled=true")
    monitor = objects["ServiceMonitor/a-rondo"]["spec"]
    (scraped,) = (
        own["metadata"]["labels"]
        for own in objects.values()
        if own["kind"] == "Service"
        and monitor["selector"]["matchLabels"].items() <= own["metadata"]["labels"].items()
        and monitor["endpoints"][0]["port"] in [port["name"] for port in own["spec"]["ports"]]
    )
    assert scraped[monitor["jobLabel"]] == "rondo"


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ([], "set models.volume or models.initContainer"),
        ([MODELS, "variant=cuda9"], 'unknown variant "cuda9"; the chart lists cpu, cuda,'),
        ([MODELS, "variant=cuda13.4"], "cuda13.4 is off: "),
        ([MODELS, "access.clientCertificates=true"], "needs access.tlsSecret"),
        ([MODELS, "clients.sharedMemory=1Gi"], "needs clients.containers"),
        ([MODELS, *CLIENT, "clients.sharedMemory=much"], "sharedMemory"),
        ([MODELS, "clients.containers[0].name=app"], "image"),
        ([MODELS, "http.allowedOrigins={https://a.example}"], "needs http.enabled"),
        ([MODELS, "http.enabled=true", "http.allowedOrigins={a.example/}"], "allowedOrigins"),
        ([MODELS, "http.enabled=true", "http.port=50051"], "have to differ"),
        ([MODELS, "replicaCount=3"], "replicaCount"),
        ([MODELS, "server.drainSeconds=soon"], "drainSeconds"),
        ([MODELS, "autoscaling.slotPercent=150"], "slotPercent"),
        ([MODELS, "autoscaling.enabled=true", "autoscaling.minReplicas=9"], "is above"),
        (["models.volume.configMap.name=m", "models.writable=true"], "every configMap read-only"),
        (
            [MODELS, "models.volume.persistentVolumeClaim.readOnly=true", "models.writable=true"],
            "remove readOnly",
        ),
        ([MODELS, "training.publishing=true"], "need training.enabled"),
        ([MODELS, f"{CHECKPOINTS}=saved"], "need training.enabled"),
        ([MODELS, "training.enabled=true"], "needs one replica, or service.affinity"),
        ([MODELS, *TRAINING, "autoscaling.enabled=true"], "needs one replica"),
        ([MODELS, *TRAINING, "training.publishing=true"], "needs models.writable"),
        ([MODELS, *TRAINING, "training.checkpoints.secret.secretName=s"], "every secret read-only"),
        ([MODELS, *TRAINING, f"{CHECKPOINTS}=models"], "needs another claim"),
        (["models.initContainer.image=fetch", *PUBLISHING], "lost with its pod"),
        (
            ["models.volume.emptyDir.medium=", *PUBLISHING, "replicas=2", "service.affinity=true"],
            "that all pods share",
        ),
    ],
)
def test_bad_values_are_refused_by_name(template, values, cause):
    done = run(*template(*values))
    assert done.returncode != 0
    assert cause in done.stderr
