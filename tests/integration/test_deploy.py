"""Validation of the files in deploy/, and runs of their commands. `.ci/tools` installs the programs."""

import json
import os
import re
import shutil
import signal
import subprocess
from contextlib import suppress
from graphlib import TopologicalSorter
from pathlib import Path

import dask
import jsonschema
import psutil
import pytest
import yaml
from dask.utils import parse_bytes

import dasktree
from dasktree.data.spill_settings import select_spill_directory
from tests.helpers.assertions import assert_same_model
from tests.helpers.clusters import wait_until
from tests.helpers.containers import (
    DEPLOY_DIRECTORY,
    MINIMAL_ENVIRONMENT,
    ROOT,
    ContainerHost,
    Image,
    find_program,
    kill_process_tree,
)

pytestmark = pytest.mark.long

COMPOSE = DEPLOY_DIRECTORY / "compose.yaml"
SECRETS = {"S3_ACCESS_KEY": "testkey", "S3_SECRET_KEY": "testsecret"}
FLIGHTS = ROOT / "examples" / "flights.parquet"


def run_checker(program, *arguments, **environment):
    command, environment = [find_program(program), *arguments], MINIMAL_ENVIRONMENT | environment
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def write_broken_copy(path, old, new, directory):
    text = path.read_text()
    assert old in text
    (directory / path.name).write_text(text.replace(old, new))
    return directory / path.name


def get_flag_value(command, name):
    words = [part for word in command for part in word.split("=", 1)]
    return words[words.index(name) + 1]


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    return Image(tmp_path_factory.mktemp("image"))


@pytest.fixture
def host(tmp_path):
    with ContainerHost(tmp_path) as host:
        yield host


@pytest.fixture(scope="module")
def services():
    result = run_checker("docker-compose", "--file", COMPOSE, "config", "--format", "json", **SECRETS)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


@pytest.fixture(scope="module")
def expected_model():
    with dasktree.Dataset(FLIGHTS, "arr_delay > 15", drop=["arr_time", "air_time"]) as data:
        return dasktree.GradientBoostingClassifier(n_estimators=100).fit(data)


# The image


def test_the_dockerfile_passes_a_linter_that_rejects_a_broken_one(tmp_path):
    for name in ("Dockerfile", "minio.Dockerfile"):
        result = run_checker("dockerfile-utils", "lint", DEPLOY_DIRECTORY / name)
        assert (result.returncode, result.stdout) == (0, "")
    result = run_checker(
        "dockerfile-utils",
        "lint",
        write_broken_copy(DEPLOY_DIRECTORY / "Dockerfile", "WORKDIR", "WORKDRI", tmp_path),
    )
    assert result.returncode
    assert "WORKDRI" in result.stdout


def test_a_container_is_not_root_and_writes_only_to_scratch(image, host):
    container = host.start_container(
        image, ["sh", "-c", f"id -u; touch file; touch {image.directory}/other"], {}
    )
    user, error_message = container.wait_for_exit(1).splitlines()
    assert int(user) > 0
    assert "Read-only file system" in error_message
    assert (container.scratch_directory / "file").exists()
    assert all(path.stat().st_mode & 0o004 for path in image.directory.rglob("*.nb?"))


@pytest.mark.parametrize(
    ("change", "is_used"),
    [
        ("", True),
        ("NUMBA_CACHE_DIR={directory}/kernels", False),  # the image's own copy, which is read-only
        ("-u NUMBA_CPU_NAME -u NUMBA_CPU_FEATURES", False),  # another processor
    ],
)
def test_kernels_are_used_only_as_the_image_sets_them_up(image, host, change, is_used):
    code = "import numpy; from dasktree.model.sort_keys import floats_to_keys; floats_to_keys(numpy.zeros(3))"
    container = host.start_container(
        image, ["env", *change.format(directory=image.directory).split(), "python", "-c", code], {}
    )
    container.wait_for_exit()
    assert bool(container.find_kernel_files("loaded from")) == is_used


def test_a_container_without_scratch_says_so(image, host):
    container = host.start_container(image, ["true"], {"NUMBA_CACHE_DIR": str(image.directory / "absent")})
    assert "Mount a writable volume at /scratch" in container.wait_for_exit(1)


# Compose


@pytest.mark.parametrize(("old", "new"), [("read_only:", "readonly:"), ("worker: {", "workers: {")])
def test_a_broken_compose_file_is_rejected(tmp_path, old, new):
    result = run_checker(
        "docker-compose", "--file", write_broken_copy(COMPOSE, old, new, tmp_path), "config", "-q", **SECRETS
    )
    assert result.returncode
    assert new.partition(":")[0] in result.stderr


@pytest.mark.parametrize("name", SECRETS)
@pytest.mark.parametrize("is_empty", [False, True])
def test_compose_needs_its_secrets(name, is_empty):
    others = {key: value for key, value in SECRETS.items() if key != name} | ({name: ""} if is_empty else {})
    result = run_checker(
        "docker-compose", "--file", COMPOSE, "--env-file", os.devnull, "config", "-q", **others
    )
    assert result.returncode
    assert f"{name} is missing a value: choose a" in result.stderr


def get_dockerfile(service):
    return Path(service["build"]["context"], service["build"]["dockerfile"])


def uses_dasktree_image(service):
    return get_dockerfile(service) == DEPLOY_DIRECTORY / "Dockerfile"


def test_compose_builds_the_minio_release_that_these_tests_run(services):
    release = re.search(r"RELEASE\.(\S+)Z", run_checker("minio", "--version").stdout)[1]
    assert f"minio-server={re.sub('[-T]', '.', release)} " in get_dockerfile(services["s3"]).read_text()


def test_compose_publishes_on_loopback_and_limits_memory(services):
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {
        "127.0.0.1"
    }
    worker = services["worker"]
    limit = int(worker["deploy"]["resources"]["limits"]["memory"])
    assert parse_bytes(get_flag_value(worker["command"], "--memory-limit")) == limit
    assert [name for name, service in services.items() if not uses_dasktree_image(service)] == ["s3"]
    for service in filter(uses_dasktree_image, services.values()):
        assert service["read_only"]
        assert "/scratch" in [volume["target"] for volume in service["volumes"]]


def start_compose_services(host, image, services):
    for name in ("minio", "curl"):
        find_program(name)
    needs = {name: service.get("depends_on", {}) for name, service in services.items()}
    for service in map(services.get, TopologicalSorter(needs).static_order()):
        for _ in range(service.get("deploy", {}).get("replicas", 1)):
            container = host.start_container(
                image if uses_dasktree_image(service) else None, service["command"], service["environment"]
            )
            if "healthcheck" in service:
                container.wait_until_healthy(service["healthcheck"]["test"][1:])
            else:
                container.wait_for_exit()


def assert_trained(host, command, expected):
    options = {"endpoint_url": f"http://127.0.0.1:{host.substitutions['9000']}"}
    for name in ("--out", "--checkpoint"):
        assert get_flag_value(command, name).startswith("s3://")
        assert_same_model(dasktree.load(get_flag_value(command, name), options), expected)
    assert set().union(*(container.find_kernel_files("saved to") for container in host.containers)) == set()


def assert_on_loopback(pids):
    listening, parents = set(), [psutil.Process(int(pid)) for pid in pids if psutil.pid_exists(int(pid))]
    for process in parents + [child for parent in parents for child in parent.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            listening |= {
                socket.laddr.ip for socket in process.net_connections() if socket.status == "LISTEN"
            }
    assert listening - {"::1"} == {"127.0.0.1"}


def test_the_compose_commands_train_from_s3_to_s3_and_compile_nothing(host, image, services, expected_model):
    start_compose_services(host, image, services)
    assert_on_loopback(container.process.pid for container in host.containers)
    assert_trained(host, services["train"]["command"], expected_model)
    histogram_builders = [
        container
        for container in host.containers
        if "histogram." in " ".join(container.find_kernel_files("loaded from"))
    ]
    assert len(histogram_builders) == 2


# Kubernetes


def load_manifest(path):
    """Return the last YAML document, which in `deploy/kubernetes` follows its network policy."""
    return list(yaml.safe_load_all(path.read_text()))[-1]


def forbid_unknown_fields(schema):
    """Make `schema` reject unknown fields. Kubernetes drops them, so its schemas accept misspelled names."""
    if not isinstance(schema, dict):
        return schema
    inner = {key: forbid_unknown_fields(value) for key, value in schema.items()}
    return {"additionalProperties": False} | inner if "type" in schema and "properties" in schema else inner


def find_schema_errors(resource):
    directories = [Path(directory, "dask-kubernetes-crds") for directory in os.get_exec_path()]
    directory = next(filter(Path.is_dir, directories), None) or pytest.skip("needs the CRDs; see .ci/tools")
    definition = load_manifest(directory / f"{resource['kind'].lower()}.yaml")["spec"]
    versions = {f"{definition['group']}/{version['name']}": version for version in definition["versions"]}
    schema = versions[resource["apiVersion"]]["schema"]["openAPIV3Schema"]["properties"]["spec"]
    return [
        error.message
        for error in jsonschema.Draft4Validator(forbid_unknown_fields(schema)).iter_errors(resource["spec"])
    ]


CLUSTER, JOB = DEPLOY_DIRECTORY / "kubernetes" / "cluster.yaml", DEPLOY_DIRECTORY / "kubernetes" / "job.yaml"


@pytest.mark.parametrize("path", [CLUSTER, JOB], ids=["cluster", "job"])
def test_a_manifest_fits_a_schema_that_rejects_broken_ones(tmp_path, path):
    assert find_schema_errors(load_manifest(path)) == []
    for old, new, expected_name in [
        ("readOnlyRootFilesystem", "readOnlyRoot", "readOnlyRoot"),
        ("replicas: 2", "replicas: two", "two"),
        ("worker:\n", "workers:\n", "workers"),
    ]:
        assert f"'{expected_name}'" in " ".join(
            find_schema_errors(load_manifest(write_broken_copy(path, old, new, tmp_path)))
        )


def load_pod_specs():
    job = load_manifest(JOB)["spec"]
    return {name: pod["spec"] for name, pod in (job["cluster"]["spec"] | {"job": job["job"]}).items()}


def test_both_manifests_hold_the_same_cluster():
    cluster, job = load_manifest(CLUSTER), load_manifest(JOB)
    specs = cluster["spec"], job["spec"]["cluster"]["spec"]
    for resource, spec in zip((cluster, job), specs, strict=True):
        selector = spec["scheduler"]["service"]["selector"]
        assert selector.pop("dask.org/cluster-name") == resource["metadata"]["name"]
    assert specs[0] == specs[1]


def test_pods_are_confined_and_sized_as_their_flags_say():
    for pod in load_pod_specs().values():
        (container,) = pod["containers"]
        assert (
            f"\nUSER {pod['securityContext']['runAsUser']}:" in (DEPLOY_DIRECTORY / "Dockerfile").read_text()
        )
        assert container["securityContext"]["readOnlyRootFilesystem"]
        assert container["volumeMounts"] == [{"name": pod["volumes"][0]["name"], "mountPath": "/scratch"}]
        assert "command" not in container
    (worker,) = load_pod_specs()["worker"]["containers"]
    requests, limits = worker["resources"]["requests"], worker["resources"]["limits"]
    assert (
        get_flag_value(worker["args"], "--memory-limit") == f"{limits['memory']}B" == f"{requests['memory']}B"
    )
    assert get_flag_value(worker["args"], "--nthreads") == requests["cpu"]
    assert load_pod_specs()["worker"]["volumes"][0]["emptyDir"]["sizeLimit"] == requests["ephemeral-storage"]


def test_workers_limit_their_spill_files_to_the_scratch_volume():
    (worker,) = load_pod_specs()["worker"]["containers"]
    settings = dask.config.collect_env({variable["name"]: variable["value"] for variable in worker["env"]})
    with dask.config.set(settings):
        max_bytes = select_spill_directory(get_flag_value(worker["args"], "--local-directory")).max_bytes
    assert (
        0.9 < max_bytes / parse_bytes(load_pod_specs()["worker"]["volumes"][0]["emptyDir"]["sizeLimit"]) < 1
    )


@pytest.mark.parametrize("path", [CLUSTER, JOB], ids=["cluster", "job"])
def test_only_the_cluster_its_clients_and_the_operator_reach_its_pods(path):
    policy, resource = yaml.safe_load_all(path.read_text())
    name, (rule,) = resource["metadata"]["name"], policy["spec"]["ingress"]

    def is_allowed(namespace, labels):
        return any(
            peer["podSelector"]["matchLabels"].items() <= labels.items()
            and peer.get("namespaceSelector", {}).get("matchLabels", {}).get("kubernetes.io/metadata.name")
            == namespace
            for peer in rule["from"]
        )

    member, operator = {"dask.org/cluster-name": name}, {"app.kubernetes.io/name": "dask-kubernetes-operator"}
    assert (policy["kind"], policy["spec"]["policyTypes"]) == ("NetworkPolicy", ["Ingress"])
    assert policy["spec"]["podSelector"] == {"matchLabels": member}
    for namespace, labels in [
        (None, member),
        (None, {"dasktree/client-of": name}),
        ("dask-operator", operator),
    ]:
        assert is_allowed(namespace, labels)
    for namespace, labels in [
        (None, {}),
        (None, {"dask.org/cluster-name": "other"}),
        ("other", member | operator),
    ]:
        assert not is_allowed(namespace, labels)


def run_pod(host, image, pod, secret, **from_operator):
    (container,) = pod["containers"]
    environment = from_operator | {
        variable["name"]: variable["value"] for variable in container.get("env", [])
    }
    if "envFrom" in container:
        environment |= secret
    command = [
        re.sub(r"\$\((\w+)\)", lambda match: environment[match[1]], argument)
        for argument in container["args"]
    ]
    return host.start_container(image, command, environment)


def make_readiness_command(pod):
    (container,) = pod["containers"]
    probe = container["readinessProbe"]["httpGet"]
    port = {port["name"]: port["containerPort"] for port in container["ports"]}[probe["port"]]
    return ["curl", "--fail", f"http://127.0.0.1:{port}{probe['path']}"]


def test_the_job_waits_for_its_cluster_and_resumes_when_restarted(host, image, services, expected_model):
    start_compose_services(host, image, {name: services[name] for name in ("s3", "bucket")})
    secret, address = services["train"]["environment"], {"DASK_SCHEDULER_ADDRESS": "tcp://scheduler:8786"}
    job = run_pod(host, image, load_pod_specs()["job"], secret, **address)
    scheduler = run_pod(host, image, load_pod_specs()["scheduler"], secret)
    workers = [
        run_pod(
            host, image, load_pod_specs()["worker"], secret, DASK_WORKER_NAME=f"worker-{index}", **address
        )
        for index in range(load_manifest(CLUSTER)["spec"]["worker"]["replicas"])
    ]
    wait_until((host.directory / "data" / "dasktree" / "checkpoint.json").exists, 120)
    job.process.terminate()
    assert job.process.wait() != 0
    scheduler.wait_until_healthy(make_readiness_command(load_pod_specs()["scheduler"]))
    for worker in workers:
        worker.wait_until_healthy(make_readiness_command(load_pod_specs()["worker"]))
    assert_on_loopback(container.process.pid for container in host.containers)
    job.start()
    job.wait_for_exit()
    assert_trained(host, load_pod_specs()["job"]["containers"][0]["args"], expected_model)


# SLURM

SBATCH = DEPLOY_DIRECTORY / "slurm" / "train.sbatch"
FAKE_COMMANDS = {
    "sbatch": 'cp "$1" job.$$.sh; setsid bash job.$$.sh >job.$$.log 2>&1 & echo $! | tee -a submitted',
    "scancel": 'echo "$1" >>cancelled; kill -- "-$1"',
}


@pytest.mark.parametrize("name", ["deploy/slurm/train.sbatch", "deploy/image/entrypoint.sh", ".ci/tools"])
def test_scripts_pass_shellcheck_which_rejects_broken_ones(tmp_path, name):
    assert run_checker("shellcheck", ROOT / name).returncode == 0
    assert run_checker("shellcheck", write_broken_copy(ROOT / name, '"', "", tmp_path)).returncode == 1


@pytest.fixture
def sbatch(tmp_path):
    """Yield a function that starts the batch script. The jobs that it submits run as local processes."""
    shutil.copytree(DEPLOY_DIRECTORY, tmp_path / "deploy")
    for name, body in FAKE_COMMANDS.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    environment = MINIMAL_ENVIRONMENT | {
        "PATH": f"{tmp_path}{os.pathsep}{MINIMAL_ENVIRONMENT['PATH']}",
        "TMPDIR": str(tmp_path),
        "DASK_JOBQUEUE__SLURM__INTERFACE": "lo",
    }
    started = []

    def start(*arguments):
        command = ["bash", SBATCH, "--jobs", "2", FLIGHTS, "--drop", "arr_time,air_time", *arguments]
        started.append(subprocess.Popen(command, cwd=tmp_path, env=environment))
        return started[-1]

    yield start
    for driver in started:
        kill_process_tree(driver)
    for job in read_job_ids(tmp_path, "submitted"):
        with suppress(ProcessLookupError):
            os.killpg(int(job), signal.SIGKILL)


def read_job_ids(directory, state):
    path = directory / state
    return sorted(path.read_text().split()) if path.exists() else []


def test_the_slurm_job_stops_on_sigterm_and_resumes(sbatch, tmp_path, expected_model):
    arguments = "--target", "arr_delay > 15", "--checkpoint", "checkpoint.json", "--out", "model.json"
    arguments += "--set", "n_estimators=100"
    driver = sbatch(*arguments)
    wait_until(lambda: (tmp_path / "checkpoint.json").exists() or driver.poll() is not None, 120)
    assert_on_loopback([driver.pid, *read_job_ids(tmp_path, "submitted")])
    driver.terminate()
    assert driver.wait() == 143
    assert not (tmp_path / "model.json").exists()
    assert sbatch(*arguments).wait() == 0
    assert_same_model(dasktree.load(tmp_path / "model.json"), expected_model)
    assert len(read_job_ids(tmp_path, "submitted")) == 4
    assert read_job_ids(tmp_path, "cancelled") == read_job_ids(tmp_path, "submitted")
    assert not list(tmp_path.glob(".dask-jobqueue*"))  # the workers' key

    script = next(tmp_path.glob("job.*.sh"))
    assert run_checker("shellcheck", script).returncode == 0
    for expected in ("--mem=32G", "--memory-limit 32.00GiB", "--cpus-per-task=8", "--nthreads 8", " tls://"):
        assert expected in script.read_text()


def test_the_slurm_job_passes_on_a_failure_and_cancels_its_workers(sbatch, tmp_path):
    assert sbatch("--no-such-option").wait() == 2
    assert read_job_ids(tmp_path, "cancelled") == read_job_ids(tmp_path, "submitted")
