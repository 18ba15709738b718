"""The JobSet manifest fits its schema, and its pods' job survives a preemption."""

import json
import math
import re
import secrets
from pathlib import Path

import pytest
import yaml

from schedulers.hosts import SCRIPT, Command, assert_as_on_one_device
from schedulers.training import FAULTY_STEP, STEPS
from support.launches import until
from support.namespaces import Cluster

ROOT = Path(__file__).parents[2]
TEXT = (ROOT / "examples/gke/jobset.yaml").read_text()
JOBSET = yaml.safe_load(TEXT)
(SLICE,) = JOBSET["spec"]["replicatedJobs"]
JOB = SLICE["template"]["spec"]
POD = JOB["template"]["spec"]
(CONTAINER,) = POD["containers"]


def fields(tree, path=""):
    branches = tree.items() if isinstance(tree, dict) else enumerate(tree)
    for key, value in branches:
        yield f"{path}.{key}"
        if isinstance(value, dict | list):
            yield from fields(value, f"{path}.{key}")


def validate(text):
    """Kubeflow generates these models from the OpenAPI schemas of JobSet and Kubernetes."""
    from kubeflow_trainer_api.models import JobsetV1alpha2JobSet

    manifest = yaml.safe_load(text)
    # They check types, required fields and Kubernetes' enums, and drop what they do not know.
    known = JobsetV1alpha2JobSet.from_dict(manifest).to_dict()
    if unknown := set(fields(manifest)) - set(fields(known)):
        raise ValueError(f"unknown field {min(unknown)}")


def test_the_manifest_fits_the_schema():
    validate(TEXT)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("maxRestarts:", "maxRestart:", r"unknown field \.spec\.failurePolicy\.maxRestart$"),
        ("backoffLimit:", "backOffLimit:", r"unknown field .*template\.spec\.backOffLimit$"),
        ("secretKeyRef:", "secretRef:", r"unknown field .*valueFrom\.secretRef$"),
        ("completionMode: Indexed", "completionMode: indexed", "must be one of enum values"),
        ("replicas: 1", "replicas: one", "valid integer"),
    ],
)
def test_a_misspelt_one_does_not(right, wrong, message):
    with pytest.raises(ValueError, match=message):
        validate(TEXT.replace(right, wrong))


def test_its_pods_fill_the_slice():
    chips = math.prod(map(int, POD["nodeSelector"]["cloud.google.com/gke-tpu-topology"].split("x")))
    each = int(CONTAINER["resources"]["limits"]["google.com/tpu"])
    assert JOB["parallelism"] == JOB["completions"] == chips / each


def test_the_example_takes_its_command_and_the_page_makes_its_secret():
    import frames_from_bucket.train as example

    _, script, *flags = CONTAINER["command"]
    assert (ROOT / script).samefile(example.__file__)
    assert example.parse_arguments(flags).output.startswith("gs://")
    (key,) = [it for it in CONTAINER["env"] if it["name"] == "PODLING_JOB_KEY"]
    made = "secret generic {name} --from-literal={key}=".format(**key["valueFrom"]["secretKeyRef"])
    assert made in (ROOT / "docs/guide/schedulers.md").read_text()


def pod_name(index, worker):
    name = JOBSET["metadata"]["name"]
    return f"{name}-{SLICE['name']}-{index}-{worker}.{name}"


def start_pods(cluster, slices, *command):
    """Two to a slice, with the variables that GKE adds. Their names resolve only after a while."""
    hosts, key, pods = list(cluster.addresses), secrets.token_hex(32), []
    for number, host in enumerate(hosts):
        cluster.name_hosts(host, {})
        index, worker = divmod(number, 2)
        variables = {
            "TPU_WORKER_HOSTNAMES": f"{pod_name(index, 0)},{pod_name(index, 1)}",
            "TPU_WORKER_ID": worker,
            "MEGASCALE_NUM_SLICES": slices,
            "MEGASCALE_SLICE_ID": index,
            "MEGASCALE_COORDINATOR_ADDRESS": pod_name(0, 0),
        }
        own = variables | {"PODLING_JOB_KEY": key, "CPU_NUM_DEVICES": 2 // slices}
        pods.append(Command(cluster, host, *command, **own))
    listening = until(lambda: Command(cluster, hosts[0], "ss", "-Hltn", "sport = 12355").succeed())
    assert re.findall(r"\S+:12355", listening) == [f"{cluster.addresses[hosts[0]]}:12355"]
    names = {pod_name(*divmod(n, 2)): cluster.addresses[host] for n, host in enumerate(hosts)}
    for host in hosts:
        cluster.name_hosts(host, names)
    return pods


@pytest.mark.long
@pytest.mark.parametrize(("slices", "how"), [(1, "replicas"), (2, "spmd")])
def test_a_preemption_costs_no_restart_and_no_step(tmp_path_factory, tmp_path, slices, how):
    hosts = [f"node{n + 1}" for n in range(2 * slices)]
    (free,) = [it["onExitCodes"] for it in JOB["podFailurePolicy"]["rules"] if "onExitCodes" in it]
    command = "python", SCRIPT, how, tmp_path, "preempt"
    with Cluster(tmp_path_factory.mktemp("cluster"), hosts) as cluster:
        for host in hosts:
            cluster.ip(host, "route add default via 192.0.2.1")  # the hub, which leads nowhere
        for pod in start_pods(cluster, slices, *command):
            assert pod.wait() in free["values"], pod.output
        for pod in start_pods(cluster, slices, *command):
            pod.succeed()
    resumed = json.loads((tmp_path / "0.json").read_text())["resumed"]
    assert FAULTY_STEP <= resumed < STEPS
    assert_as_on_one_device(tmp_path, 4, resumed=resumed, hosts=hosts)
