"""Build the pods of a generation: a template plus a name, labels and a plan."""

from collections.abc import Sequence
from typing import Any

from deepspeed_operator.api.pod import Opaque
from deepspeed_operator.api.status import Status
from deepspeed_operator.controller import names
from deepspeed_operator.controller.children import common, gang_scheduling, templates
from deepspeed_operator.controller.children.node_affinity import (
    avoiding,
    avoiding_spot_nodes,
    excluded_nodes,
)
from deepspeed_operator.controller.children.secrets import find_secret_sources
from deepspeed_operator.controller.children.strategic_merge import merge
from deepspeed_operator.controller.children.templates import main_container
from deepspeed_operator.controller.job import Job
from deepspeed_operator.controller.observed import Slot
from deepspeed_operator.controller.policies.reports import history
from deepspeed_operator.controller.settings import JobSettings
from deepspeed_operator.job_files import (
    STORAGE_DIR,
    agent_plan_fields,
    launcher_plan_fields,
    output_dir,
    plan_fields,
)
from dsjob_runtime.wire import codec
from dsjob_runtime.wire.plan import PLAN_VARIABLE, AgentPlan, LauncherPlan
from dsjob_runtime.wire.report import Progress


class PodBuilder:
    """Builds a job's pod manifests from its `launcher` and `worker` templates.

    `bad_nodes` are those that any job has found faulty.
    """

    def __init__(
        self,
        job: Job,
        status: Status,
        settings: JobSettings,
        limit_ranges: Sequence[Opaque] = (),
        bad_nodes: Sequence[str] = (),
    ) -> None:
        assert status.run.images, "images are pinned before any pod is created"
        self._job, self._status = job, status
        own = status.avoided_nodes or []
        launcher = templates.launcher_template(job, status.run.images, settings, limit_ranges)
        self.launcher = avoiding(avoiding_spot_nodes(launcher), [], own, bad_nodes)
        worker = templates.worker_template(job, status.run.images, settings, limit_ranges)
        worker = avoiding(worker, excluded_nodes(status, settings.bad_nodes), own, bad_nodes)
        self._secrets = find_secret_sources(worker["spec"], main_container(worker))
        self.worker: Opaque = merge(worker, self._secrets.patch)

    def manifest(self, slot: Slot) -> Opaque:
        job, generation = self._job, self._status.run.generation
        template = self.launcher if slot is None else self.worker
        identity = common.metadata(job, names.pod_name(job.name, job.uid, slot, generation))
        identity["labels"] |= {
            names.ROLE_LABEL: names.role(slot),
            names.GENERATION_LABEL: str(generation),
            **({} if slot is None else {names.WORKER_LABEL: str(slot)}),
        }
        if slot is None:
            identity["annotations"] = {names.LIMITS_ANNOTATION: codec.dumps(job.policy.limits())}
        membership = gang_scheduling.membership(job, self._status.run, names.role(slot))
        metadata = merge(merge(template["metadata"], membership), identity)

        plan = self._launcher_plan() if slot is None else self._agent_plan(slot)
        # Escaped in JSON, so that the kubelet does not expand a dollar sign in a path.
        variable = {"name": PLAN_VARIABLE, "value": codec.dumps(plan).replace("$", "\\u0024")}
        main, *sidecars = template["spec"]["containers"]
        main = {**main, "env": [*main.get("env", ()), variable]}
        spec = {**template["spec"], "containers": [main, *sidecars]}
        return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}

    def _launcher_plan(self) -> LauncherPlan:
        spec, status = self._job.spec, self._status
        path = main_container(self.launcher).get("terminationMessagePath", "/dev/termination-log")
        return LauncherPlan(
            **self._common_plan(),
            **launcher_plan_fields(spec),
            limits_path=templates.LIMITS_FILE,
            workers=status.run.members or list(range(spec.workers)),
            first_workers=status.run.first_workers or spec.workers,
            report_port=common.REPORT_PORT,
            last_report_path=path,
            needs_shared_output=spec.storage is not None,
            attempts=status.run.attempts,
            restarts=status.restarts,
            restart_reasons=status.restarts_by_reason or {},
            progress=Progress(**dict(status.progress)) if status.progress else None,
            retries_spent=status.run.retries_spent,
            history=history(status),
        )

    def _agent_plan(self, worker: int) -> AgentPlan:
        job = self._job
        return AgentPlan(
            **self._common_plan(),
            **agent_plan_fields(job.spec),
            job=job.name,
            job_id=job.uid,
            worker=worker,
            launcher_host=f"{common.support_name(job)}.{job.namespace}.svc",
            metrics_port=common.METRICS_PORT,
            output_dir=output_dir(job.spec, job.name, STORAGE_DIR),
            linger_seconds=job.spec.metrics.linger_seconds,
            secret_variables=self._secrets.variables,
            secret_folders=self._secrets.folders,
        )

    def _common_plan(self) -> dict[str, Any]:
        return {
            "generation": self._status.run.generation,
            "job_files": templates.JOB_FILES_DIR,
            "scratch": templates.SCRATCH_DIR,
            "channel_port": common.CHANNEL_PORT,
            **plan_fields(self._job.spec),
        }
