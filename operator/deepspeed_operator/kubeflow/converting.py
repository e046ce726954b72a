"""An MPIJob or a PyTorchJob as a DeepSpeedJob."""

import re

from deepspeed_operator.api import resource
from deepspeed_operator.api.pod import Opaque
from deepspeed_operator.api.reading import Document, as_the_server_sees
from deepspeed_operator.kubeflow.mpirun import Unconvertible, read_launch, without_shell
from deepspeed_operator.kubeflow.parts import Part
from deepspeed_operator.kubeflow.replicas import Replica, without_empty
from dsjob_runtime.commands import CommandError, for_each_rank

KINDS = ("MPIJob", "PyTorchJob")
_VERSIONS = {"MPIJob": ("v1", "v2beta1"), "PyTorchJob": ("v1",)}
_SAME_POLICY = ("backoffLimit", "activeDeadlineSeconds", "ttlSecondsAfterFinished", "suspend")
_FIRST = ("workers", "minWorkers", "gpusPerWorker", "ranksPerWorker", "image", "launch", "command")
_TOOL = r"(torchrun|deepspeed|accelerate|llamafactory-cli|-m torch\.distributed\.\w+)\s"
_SHELL = re.compile(r"(.*/)?(ba|da|z)?sh")
_OWN_ANNOTATION = "kubectl.kubernetes.io/last-applied-configuration"


def converted(document: Document) -> tuple[Opaque, list[str]]:
    """With a warning for each thing that is not carried over."""
    whole = Part(as_the_server_sees(document.body), document, [])
    kind = whole.take("kind")
    if whole.take("apiVersion") not in (known := [f"kubeflow.org/{v}" for v in _VERSIONS[kind]]):
        raise whole.refusal(f"must be {' or '.join(known)}", "apiVersion")
    given, theirs = whole.part("metadata"), whole.part("spec")
    given.take_all("uid", "resourceVersion", "generation", "creationTimestamp", "managedFields")
    annotations = given.take("annotations", {}, dict)
    annotations.pop(_OWN_ANNOTATION, None)
    metadata = given.take_all("name", "namespace", "labels") | {"annotations": annotations}
    whole.take("status")

    spec = _of_mpi(theirs) if kind == "MPIJob" else _of_pytorch(theirs)
    spec |= _policies(theirs, spec)
    if spec.get("ranksPerWorker") == (spec["gpusPerWorker"] or 1):
        del spec["ranksPerWorker"]
    for part in (whole, given, theirs):
        part.leave()
    job = {
        "apiVersion": resource.API_VERSION,
        "kind": resource.KIND,
        "metadata": without_empty(metadata),
        "spec": without_empty(dict.fromkeys(_FIRST) | spec),
    }
    return job, whole.warnings


def _of_mpi(theirs: Part) -> Opaque:
    roles = _roles(theirs, "mpiReplicaSpecs", ("Launcher", "Worker"), theirs.take("mainContainer"))
    if not (launcher := roles.get("Launcher")):
        raise theirs.refusal("must have a Launcher", "mpiReplicaSpecs")
    worker = roles["Worker"] if "Worker" in roles and roles["Worker"].count else launcher
    also_works = theirs.take("runLauncherAsWorker") and worker is not launcher
    workers = worker.count + bool(also_works)
    try:
        launch = read_launch(without_shell(_command(launcher)))
    except Unconvertible as error:
        raise launcher.main.refusal(str(error), "command") from error
    if launch.dropped:
        options = ", ".join(launch.dropped)
        launcher.main.warn(f"mpirun's options are not carried over: {options}", "command")

    each = launch.ranks_per_worker or theirs.fields.get("slotsPerWorker", 1)
    theirs.take("slotsPerWorker", kind=int)
    if launch.ranks and launch.ranks % workers == 0:
        each = launch.ranks // workers
    elif launch.ranks:
        problem = f"{launch.ranks} ranks can't be spread evenly, and will be {each * workers}"
        launcher.main.warn(problem, "command")
    variables = {name: {"name": name, "value": value} for name, value in launch.variables.items()}
    env = worker.variables | launcher.variables | variables
    directory = launch.directory or launcher.main.take("workingDir")

    same = worker.snapshot()
    spec: Opaque = {"workers": workers, "ranksPerWorker": each, "env": list(env.values())}
    spec |= worker.as_spec() | without_empty({"workingDir": directory})
    if worker is not launcher:
        launcher.leave(same, "dsjob's launcher runs none of your code")
        if worker.words:
            worker.main.warn("is not carried over: workers run the ranks, and no sshd", "command")
    if each < spec["gpusPerWorker"]:
        theirs.warn(f"gives {each} rank(s) to {spec['gpusPerWorker']} GPUs", "slotsPerWorker")
    for field in ("sshAuthMountPath", "mpiImplementation", "launcherCreationPolicy"):
        if theirs.take(field):
            theirs.warn("is not needed: dsjob finds the image's MPI, and uses no ssh", field)
    return spec | _program(launcher, launch.command)


def _of_pytorch(theirs: Part) -> Opaque:
    roles = _roles(theirs, "pytorchReplicaSpecs", ("Worker", "Master"), "pytorch")
    first, *others = [role for role in roles.values() if role.count] or roles.values()
    same = first.snapshot()
    spec: Opaque = first.as_spec() | {"workers": sum(role.count for role in roles.values())}
    for other in others:
        other.leave(same, why := "every worker is made as the Worker was")
        differences = {
            "command": other.words != first.words,
            "env": other.variables != first.variables,
        }
        for field in filter(differences.get, differences):
            other.main.warn(f"is not carried over: {why}", field)
    try:
        spec |= _program(first, without_shell(_command(first)))
    except Unconvertible as error:
        raise first.main.refusal(str(error), "command") from error

    elastic = theirs.part("elasticPolicy")
    spec["minWorkers"] = elastic.take("minReplicas", kind=int)
    each = theirs.take("nprocPerNode", elastic.take("nProcPerNode", "auto"))
    elastic.leave("dsjob makes the rendezvous, and grows a job up to spec.workers")
    line = " ".join(spec["command"])
    if flag := re.search(r"--(?:nproc[-_]per[-_]node|num[-_]gpus)[= ](\d+)", line):
        each = flag[1]
    if not _starts_ranks(spec["command"]):
        if any(word.endswith(".sh") for word in line.split()):
            first.main.warn("if its script calls torchrun, set launch to perWorker", "command")
        spec["ranksPerWorker"] = 1  # as there: the command runs once in each pod
    elif str(each).isdecimal():
        spec["ranksPerWorker"] = int(each)
    return spec | {"env": list(first.variables.values())}


def _roles(
    theirs: Part, field: str, known: tuple[str, ...], main: str | None
) -> dict[str, Replica]:
    given = theirs.part(field)
    roles = {name: Replica(given.part(name), main) for name in known if name in given.fields}
    if not roles:
        raise theirs.refusal(f"must have a {' or a '.join(known)}", field)
    given.leave()
    return roles


def _command(role: Replica) -> list[str]:
    if not role.has_command:
        raise Unconvertible("is needed: put the image's ENTRYPOINT there, which dsjob does not run")
    return role.words


def _starts_ranks(command: list[str]) -> bool:
    """Anywhere in a shell's script, or else as the program: --deepspeed is only an option."""
    before = r"(.*[\s;&|(/])?" if _SHELL.fullmatch(command[0]) else r"(\S*/)?(python\S* (-u )?)?"
    return bool(re.match(before + _TOOL, " ".join(command), re.DOTALL))


def _program(role: Replica, command: list[str]) -> Opaque:
    try:
        ours = for_each_rank(command)
    except CommandError:
        ours = None
    if ours and ours.unused:
        role.main.warn(f"the job's size takes the place of {', '.join(ours.unused)}", "command")
    if ours and (ours.tool or not _starts_ranks(command)):
        return {"command": command}
    role.main.warn(
        "starts its own ranks, so it runs once on each worker. It gets NODE_RANK and NNODES, and "
        "no RANK, WORLD_SIZE or hostfile",
        "command",
    )
    return {"launch": "perWorker", "command": command}


def _policies(theirs: Part, spec: Opaque) -> Opaque:
    given = theirs.part("runPolicy")
    policy = theirs.take_all(*_SAME_POLICY) | given.take_all(*_SAME_POLICY)
    for part in (theirs, given):  # v1 has it in either place
        if (cleaning := part.take("cleanPodPolicy")) == "All":
            policy["cleanPodPolicy"] = cleaning
        elif cleaning == "None":
            part.warn("is not carried over: ended pods stay, and running ones go", "cleanPodPolicy")
    gang = given.part("schedulingPolicy")
    scheduling = {"priorityClassName": gang.take("priorityClass")}
    if "queue" in gang.fields:  # which is Volcano's there
        scheduling |= {"provider": "volcano", "queue": gang.take("queue")}
    elif spec["workerTemplate"].get("spec", {}).get("schedulerName") == "volcano":
        scheduling["provider"] = "volcano"
    gang.leave("a job's group is all its pods, once scheduling.provider is set")
    given.leave()
    return {"runPolicy": policy, "scheduling": without_empty(scheduling)}
