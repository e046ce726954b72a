"""Convert an MPIJob or a PyTorchJob to a DeepSpeedJob."""

import re

from deepspeed_operator.api import resource
from deepspeed_operator.api.pod import Opaque
from deepspeed_operator.api.yaml_io import Document, normalize
from deepspeed_operator.kubeflow.mpirun import ConversionError, read_launch, without_shell
from deepspeed_operator.kubeflow.replicas import Replica, without_empty
from deepspeed_operator.kubeflow.section import Section
from dsjob_runtime.rank.command import CommandError, parse_rank_command

KINDS = ("MPIJob", "PyTorchJob")
_VERSIONS = {"MPIJob": ("v1", "v2beta1"), "PyTorchJob": ("v1",)}
_SHARED_POLICY_FIELDS = (
    "backoffLimit",
    "activeDeadlineSeconds",
    "ttlSecondsAfterFinished",
    "suspend",
)
_FIELD_ORDER = (
    "workers",
    "minWorkers",
    "gpusPerWorker",
    "ranksPerWorker",
    "image",
    "launch",
    "command",
)
_LAUNCH_TOOL = r"(torchrun|deepspeed|accelerate|llamafactory-cli|-m torch\.distributed\.\w+)\s"
_SHELL = re.compile(r"(.*/)?(ba|da|z)?sh")
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


def convert_job(document: Document) -> tuple[Opaque, list[str]]:
    """Return the DeepSpeedJob, and a warning for each field that is not converted."""
    root = Section(normalize(document.body), document, warnings=[])
    kind = root.pop("kind")
    known = [f"kubeflow.org/{version}" for version in _VERSIONS[kind]]
    if root.pop("apiVersion") not in known:
        raise root.error(f"must be {' or '.join(known)}", "apiVersion")
    given, source = root.section("metadata"), root.section("spec")
    given.pop_all("uid", "resourceVersion", "generation", "creationTimestamp", "managedFields")
    annotations = given.pop("annotations", {}, dict)
    annotations.pop(_LAST_APPLIED, None)
    metadata = given.pop_all("name", "namespace", "labels") | {"annotations": annotations}
    root.pop("status")

    spec = _convert_mpi_job(source) if kind == "MPIJob" else _convert_pytorch_job(source)
    spec |= _convert_policies(source, spec)
    if spec.get("ranksPerWorker") == (spec["gpusPerWorker"] or 1):
        del spec["ranksPerWorker"]
    for section in (root, given, source):
        section.warn_unused()
    job = {
        "apiVersion": resource.API_VERSION,
        "kind": resource.KIND,
        "metadata": without_empty(metadata),
        "spec": without_empty(dict.fromkeys(_FIELD_ORDER) | spec),
    }
    return job, root.warnings


def _convert_mpi_job(source: Section) -> Opaque:
    roles = _roles(source, "mpiReplicaSpecs", ("Launcher", "Worker"), source.pop("mainContainer"))
    if not (launcher := roles.get("Launcher")):
        raise source.error("must have a Launcher", "mpiReplicaSpecs")
    worker = roles["Worker"] if "Worker" in roles and roles["Worker"].count else launcher
    launcher_is_worker = source.pop("runLauncherAsWorker") and worker is not launcher
    workers = worker.count + bool(launcher_is_worker)
    try:
        launch = read_launch(without_shell(_command(launcher)))
    except ConversionError as error:
        raise launcher.main.error(str(error), "command") from error
    if launch.dropped:
        options = ", ".join(launch.dropped)
        launcher.main.warn(f"mpirun's options are not converted: {options}", "command")

    ranks_per_worker = launch.ranks_per_worker or source.fields.get("slotsPerWorker", 1)
    source.pop("slotsPerWorker", kind=int)
    if launch.ranks and launch.ranks % workers == 0:
        ranks_per_worker = launch.ranks // workers
    elif launch.ranks:
        problem = (
            f"{launch.ranks} ranks can't be spread evenly, and will be {ranks_per_worker * workers}"
        )
        launcher.main.warn(problem, "command")
    variables = {name: {"name": name, "value": value} for name, value in launch.variables.items()}
    env = worker.variables | launcher.variables | variables
    directory = launch.directory or launcher.main.pop("workingDir")

    snapshot = worker.snapshot()
    spec: Opaque = {
        "workers": workers,
        "ranksPerWorker": ranks_per_worker,
        "env": list(env.values()),
    }
    spec |= worker.as_spec() | without_empty({"workingDir": directory})
    if worker is not launcher:
        launcher.warn_unused(snapshot, "dsjob's launcher runs none of your code")
        if worker.argv:
            worker.main.warn("is not converted: workers run the ranks, and no sshd", "command")
    if ranks_per_worker < spec["gpusPerWorker"]:
        source.warn(
            f"gives {ranks_per_worker} rank(s) to {spec['gpusPerWorker']} GPUs", "slotsPerWorker"
        )
    for field in ("sshAuthMountPath", "mpiImplementation", "launcherCreationPolicy"):
        if source.pop(field):
            source.warn("is not needed: dsjob finds the image's MPI, and uses no ssh", field)
    return spec | _convert_command(launcher, launch.command)


def _convert_pytorch_job(source: Section) -> Opaque:
    roles = _roles(source, "pytorchReplicaSpecs", ("Worker", "Master"), "pytorch")
    first, *others = [role for role in roles.values() if role.count] or roles.values()
    snapshot = first.snapshot()
    spec: Opaque = first.as_spec() | {"workers": sum(role.count for role in roles.values())}
    why = "every worker is created from the Worker template"
    for other in others:
        other.warn_unused(snapshot, why)
        differences = {
            "command": other.argv != first.argv,
            "env": other.variables != first.variables,
        }
        for field in filter(differences.get, differences):
            other.main.warn(f"is not converted: {why}", field)
    try:
        spec |= _convert_command(first, without_shell(_command(first)))
    except ConversionError as error:
        raise first.main.error(str(error), "command") from error

    elastic = source.section("elasticPolicy")
    spec["minWorkers"] = elastic.pop("minReplicas", kind=int)
    ranks_per_worker = source.pop("nprocPerNode", elastic.pop("nProcPerNode", "auto"))
    elastic.warn_unused("dsjob handles the rendezvous, and scales a job up to spec.workers")
    line = " ".join(spec["command"])
    if flag := re.search(r"--(?:nproc[-_]per[-_]node|num[-_]gpus)[= ](\d+)", line):
        ranks_per_worker = flag[1]
    if not _starts_ranks(spec["command"]):
        if any(arg.endswith(".sh") for arg in line.split()):
            first.main.warn("if its script calls torchrun, set launch to perWorker", "command")
        spec["ranksPerWorker"] = 1  # as in Kubeflow, the command runs once in each pod
    elif str(ranks_per_worker).isdecimal():
        spec["ranksPerWorker"] = int(ranks_per_worker)
    return spec | {"env": list(first.variables.values())}


def _roles(
    source: Section, field: str, known: tuple[str, ...], main: str | None
) -> dict[str, Replica]:
    given = source.section(field)
    roles = {name: Replica(given.section(name), main) for name in known if name in given.fields}
    if not roles:
        raise source.error(f"must have a {' or a '.join(known)}", field)
    given.warn_unused()
    return roles


def _command(role: Replica) -> list[str]:
    if not role.has_command:
        raise ConversionError(
            "is required: put the image's ENTRYPOINT there, which dsjob does not run"
        )
    return role.argv


def _starts_ranks(command: list[str]) -> bool:
    """Return whether the command runs a launch tool, as its program or in a shell script.

    An option such as --deepspeed does not count.
    """
    before = r"(.*[\s;&|(/])?" if _SHELL.fullmatch(command[0]) else r"(\S*/)?(python\S* (-u )?)?"
    return bool(re.match(before + _LAUNCH_TOOL, " ".join(command), re.DOTALL))


def _convert_command(role: Replica, command: list[str]) -> Opaque:
    try:
        parsed = parse_rank_command(command)
    except CommandError:
        parsed = None
    if parsed and parsed.unused:
        role.main.warn(f"the job's size replaces {', '.join(parsed.unused)}", "command")
    if parsed and (parsed.tool or not _starts_ranks(command)):
        return {"command": command}
    role.main.warn(
        "starts its own ranks, so it runs once on each worker. It gets NODE_RANK and NNODES, and "
        "no RANK, WORLD_SIZE or hostfile",
        "command",
    )
    return {"launch": "perWorker", "command": command}


def _convert_policies(source: Section, spec: Opaque) -> Opaque:
    given = source.section("runPolicy")
    policy = source.pop_all(*_SHARED_POLICY_FIELDS) | given.pop_all(*_SHARED_POLICY_FIELDS)
    for section in (source, given):  # v1 has it in either place
        if (clean_policy := section.pop("cleanPodPolicy")) == "All":
            policy["cleanPodPolicy"] = clean_policy
        elif clean_policy == "None":
            section.warn("is not converted: ended pods stay, and running ones go", "cleanPodPolicy")
    gang = given.section("schedulingPolicy")
    scheduling = {"priorityClassName": gang.pop("priorityClass")}
    if "queue" in gang.fields:  # in Kubeflow this is a Volcano queue
        scheduling |= {"provider": "volcano", "queue": gang.pop("queue")}
    elif spec["workerTemplate"].get("spec", {}).get("schedulerName") == "volcano":
        scheduling["provider"] = "volcano"
    gang.warn_unused("a job's group is all its pods, once scheduling.provider is set")
    given.warn_unused()
    return {"runPolicy": policy, "scheduling": without_empty(scheduling)}
