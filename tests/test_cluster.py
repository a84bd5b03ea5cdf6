"""The chart on a real cluster. `./dev cluster-test` starts one, and runs this on its node."""

import json
import os

import pytest
import torch
from canary import make_versions, run_canary
from deployment import CHART, MONITORING, PODMAN, background, output, prometheus, read_yaml
from harness import PROGRAMS, ROOT, assert_close, fetch, run, save_model, sum_samples, wait_until
from safetensors.torch import load_file, save_file

pytestmark = pytest.mark.skipif(
    "RONDO_CLUSTER" not in os.environ, reason="./dev cluster-test runs it"
)

STREAMS = 200
SERVICE = "rondo.default.svc.cluster.local:50051"
HEADLESS = "rondo-headless.default.svc.cluster.local:50051"
VALUES = {
    "variant": "cpu",
    "models": {"volume": {"configMap": {"name": "models"}}},
    # Several pods have to fit on one small node.
    "resources": {"requests": {"cpu": "100m", "memory": "100Mi"}},
    "server": {"maxConnectionSeconds": 2},
}


def kubectl(*arguments, **options):
    return output("kubectl", *arguments, **options)


def pods():
    listed = json.loads(kubectl("get", "pods", "--output=json"))["items"]
    return {pod["metadata"]["name"]: pod for pod in listed}


def metric(pod, name, **labels):
    """From the pod's own page."""
    return sum_samples(fetch(f"http://{pod['status']['podIP']}:9464/metrics"), name, **labels)


def total(name, **labels):
    return sum(metric(pod, name, **labels) for pod in pods().values())


def install(replicas, **changes):
    """Returns the new pods, once they are ready and the others have gone."""
    before = pods()
    values = json.dumps(VALUES | changes | {"replicas": replicas})
    output("helm", "upgrade", "--install", "rondo", CHART, "--values=-", input=values)
    kubectl("rollout", "status", "deployment/rondo")
    for name, pod in pods().items():
        if "deletionTimestamp" in pod["metadata"]:
            kubectl("wait", f"pod/{name}", "--for=delete", "--timeout=100s")
    return [pod for name, pod in pods().items() if name not in before]


def kill(pod):
    """With no warning and no hand-over. Returns once Kubernetes has restarted its server."""
    container = pod["status"]["containerStatuses"][0]["containerID"].split("//")[1]
    output("ctr", "--namespace=k8s.io", "tasks", "kill", "--signal=KILL", container)
    ending = "jsonpath={.status.containerStatuses[0].lastState.terminated.exitCode}=137"
    for state in (ending, "condition=Ready"):
        kubectl("wait", f"pod/{pod['metadata']['name']}", f"--for={state}", "--timeout=100s")


def import_models_image(folder):
    (folder / "lstm.safetensors").chmod(0o644)
    copy = json.dumps(["/bin/cp", "/lstm.safetensors", "/models"])
    (folder / "Dockerfile").write_text(f"FROM localhost/tools:1\nCOPY lstm.* /\nCMD {copy}")
    output(PODMAN, "build", "--pull=never", "--tag=localhost/models:1", folder)
    output(PODMAN, "save", "--output", folder / "image", "localhost/models:1")
    output("ctr", "--namespace=k8s.io", "images", "import", folder / "image")


@pytest.fixture(scope="module")
def lstm(tmp_path_factory):
    """Gives the cluster this model and the demo's, and has it admit only restricted pods."""
    folder = tmp_path_factory.mktemp("models")
    model = torch.nn.LSTM(4, 16).requires_grad_(False)
    save_model(folder, "lstm", model)
    kubectl("label", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted")
    files = [f"--from-file={own}" for own in (folder, ROOT / "examples/gestures/models")]
    kubectl("create", "configmap", "models", *files)
    import_models_image(folder)
    return model


@pytest.mark.usefixtures("lstm")
def test_the_command_runs_in_a_pod_and_finds_the_service():
    install(replicas=1)
    command = ["rondo", "models", "--json", "--server=rondo:50051"]
    # kube-proxy learns of a ready pod a moment after kubectl does.
    wait_until(lambda: run(PROGRAMS / "rondo", "models", f"--server={SERVICE}").returncode == 0)
    listed = json.loads(kubectl("exec", "deployment/rondo", "--", *command))["models"]
    assert {model["name"] for model in listed if not model.get("refusal")} == {"gestures", "lstm"}


@pytest.mark.usefixtures("lstm")
@pytest.mark.parametrize("address", [SERVICE, HEADLESS])
def test_a_connected_client_follows_the_replicas_without_a_failed_call(address, tmp_path):
    install(replicas=1)
    calls = "rondo_request_duration_seconds_count"
    before = total(calls)
    bench = [PROGRAMS / "rondo", "bench", "lstm", "--method=forward", "--sequences=1"]
    bench += ["--interval-ms=50", "--seconds=600", f"--server={address}"]
    progress = tmp_path / "progress"
    with progress.open("w") as sink, background(*bench, stderr=sink):
        wait_until(lambda: total(calls) > before)
        (added,) = install(replicas=2)
        wait_until(lambda: metric(added, calls) > 0)
        install(replicas=1)
        seen = progress.read_text()
        assert " 0 failed" in wait_until(lambda: progress.read_text().removeprefix(seen))


def test_streams_outlive_a_scale_up_an_upgrade_and_a_killed_pod(lstm, tmp_path):
    install(replicas=1)
    x = torch.randn(1200, STREAMS, 4)
    save_file({"x": x}, tmp_path / "in")

    def stream(name, *flags):
        files = ["-i", tmp_path / "in", "-o", tmp_path / name]
        return [PROGRAMS / "rondo", "stream", "lstm", *files, f"--streams={STREAMS}", *flags]

    def wait_for_all_streams():
        wait_until(lambda: client.poll() is not None or total("rondo_sequences") == STREAMS)
        assert client.poll() is None, "the streams ended before all had happened to them"

    def resumed(pod):
        return metric(pod, "rondo_sequences_opened_total", origin="snapshot")

    output(*stream("calm", "--chunk=2", f"--server={SERVICE}"))
    paced = ["--chunk=2", "--interval-ms=300", "--snapshot-steps=32", f"--server={HEADLESS}"]
    with background(*stream("disturbed", *paced)) as client:
        wait_for_all_streams()

        (added,) = install(replicas=2)
        late = stream("late", "--chunk=600", f"--server={HEADLESS}")
        wait_until(lambda: output(*late) is not None and metric(added, "rondo_chunks_total") > 0)
        opened = metric(added, "rondo_sequences_opened_total")
        print(f"\nscaled up: the new replica served {opened:.0f} new streams")
        wait_for_all_streams()

        upgraded = install(replicas=2, models={"initContainer": {"image": "localhost/models:1"}})
        assert len(upgraded) == 2
        wait_for_all_streams()
        assert sum(map(resumed, upgraded)) == STREAMS
        print(f"upgraded: the new replicas resumed {[int(resumed(pod)) for pod in upgraded]}")

        survivor, victim = sorted(upgraded, key=resumed)
        kill(victim)
        wait_for_all_streams()
        assert resumed(survivor) + resumed(victim) == STREAMS
        print(f"killed one: the other has now resumed {resumed(survivor):.0f}")

        assert client.wait(600) == 0

    calm = load_file(tmp_path / "calm")
    y, (hn, cn) = lstm(x)
    assert_close(calm, {"y": y, "hn": hn, "cn": cn})
    for name in ("disturbed", "late"):
        # A norm over all rows could hide one lost step.
        got = load_file(tmp_path / name)
        difference = max((got[key] - calm[key]).abs().max() for key in calm)
        print(f"the {name} streams differ from the undisturbed by {difference:.1e} at most")
        assert difference < 1e-5


class CanaryPods:
    """Two pods whose folder of models is a ConfigMap."""

    address = HEADLESS

    def __init__(self, folder, modules):
        paths = {"config.json": "m/config.json"}
        (folder / "config.json").write_text(json.dumps({"versions": {1: 1}}))
        for number, module in modules.items():
            save_model(folder, number, module)
            paths[f"{number}.safetensors"] = f"m/{number}/model.safetensors"
        kubectl("create", "configmap", "canary", f"--from-file={folder}")
        items = [{"key": key, "path": path} for key, path in paths.items()]
        self._models = {"volume": {"configMap": {"name": "canary", "items": items}}}
        self._rollouts = 0
        self.replace()

    def set_shares(self, shares):
        patch = {"data": {"config.json": json.dumps({"versions": shares})}}
        kubectl("patch", "configmap", "canary", f"--patch={json.dumps(patch)}")

    def replace(self):
        self._rollouts += 1
        annotations = {"rollout": str(self._rollouts)}
        assert len(install(replicas=2, models=self._models, podAnnotations=annotations)) == 2

    def metric(self, name, **labels):
        return [metric(pod, name, **labels) for pod in pods().values()]


@pytest.mark.usefixtures("lstm")
def test_streams_lose_nothing_in_a_canary_and_a_rollback_while_pods_change(tmp_path):
    modules = make_versions()
    run_canary(CanaryPods(tmp_path, modules), modules)


@pytest.mark.usefixtures("lstm")
def test_prometheus_discovers_and_scrapes_each_pod(tmp_path):
    install(replicas=2)
    config = read_yaml(MONITORING / "prometheus-kubernetes.yaml")
    config["scrape_configs"][0]["kubernetes_sd_configs"][0]["kubeconfig_file"] = os.environ[
        "KUBECONFIG"
    ]
    with prometheus(tmp_path, config) as query:
        series = 'rondo_build_info{job="rondo", namespace="default", variant="cpu"}'
        wait_until(lambda: len(query(series)) >= len(pods()))
        assert sorted(labels["pod"] for labels, _ in query(series)) == sorted(pods())


@pytest.mark.usefixtures("lstm")
def test_a_pod_with_secrets_passes_its_probes_and_admits_only_known_callers(tmp_path):
    certificate, key, token = tmp_path / "tls.crt", tmp_path / "tls.key", "0123456789abcdef"
    output(
        *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-noenc", "-subj", "/CN=rondo"),
        *("-addext", "subjectAltName=DNS:rondo", "-out", certificate, "-keyout", key),
    )
    files = [f"--from-file={own}" for own in (certificate, key, f"ca.crt={certificate}")]
    kubectl("create", "secret", "generic", "tls", *files)
    kubectl("create", "secret", "generic", "tokens", f"--from-literal=tokens=test infer {token}")
    (pod,) = install(
        replicas=1,
        access={"tlsSecret": "tls", "clientCertificates": True, "tokensSecret": "tokens"},
        # The server fails where it cannot make this folder.
        server={"extraArgs": ["--allow-training", "--checkpoints=/scratch/checkpoints"]},
        extraVolumes=[{"name": "scratch", "emptyDir": {}}],
        extraVolumeMounts=[{"name": "scratch", "mountPath": "/scratch"}],
    )

    def call(*flags):
        method = [f"{pod['status']['podIP']}:50051", "rondo.v1.RondoService/ListModels"]
        return run("grpcurl", f"-cacert={certificate}", "-servername=rondo", *flags, *method)

    identity, bearer = [f"-cert={certificate}", f"-key={key}"], f"-H=authorization: Bearer {token}"
    assert "lstm" in call(*identity, bearer).stdout
    assert "needs a token" in call(*identity).stderr
    assert call(bearer).returncode != 0


@pytest.mark.usefixtures("lstm")
def test_the_api_server_accepts_a_gpu_release_with_an_autoscaler():
    values = {"models": VALUES["models"], "autoscaling": {"enabled": True}}
    rendered = output("helm", "template", "gpu", CHART, "--values=-", input=json.dumps(values))
    apply = ["apply", "--dry-run=server", "--warnings-as-errors", "--filename=-"]
    assert "horizontalpodautoscaler" in kubectl(*apply, input=rendered)
