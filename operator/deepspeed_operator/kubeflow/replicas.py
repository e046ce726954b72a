"""A role's pod template, as the fields of a job."""

import copy
from typing import Any

from deepspeed_operator.api.pod import MAIN_CONTAINER, Opaque
from deepspeed_operator.api.verdict import GPU_RESOURCE
from deepspeed_operator.kubeflow.parts import Part

_AS_IN_A_POD = ("image", "workingDir", "envFrom", "volumeMounts")


class Replica:
    def __init__(self, part: Part, main_name: str | None) -> None:
        self.count: int = part.take("replicas", 1, int)
        template = part.part("template")
        self.metadata, self.pod = template.part("metadata"), template.part("spec")
        for holder in (part, self.pod):
            if holder.take("restartPolicy") not in (None, "OnFailure"):
                holder.warn("is not carried over: runPolicy decides on retries", "restartPolicy")
        if not (containers := self.pod.parts("containers")):
            raise self.pod.refusal("must have a container", "containers")
        named = (c for c in containers if c.fields.get("name") == main_name)
        self.main = next(named, containers[0])
        self._sidecars = [c.fields for c in containers if c is not self.main]
        self.main.take("name")
        words = self.main.take("command", [], list), self.main.take("args", [], list)
        self.has_command = bool(words[0])
        self.words = [str(word) for word in (*words[0], *words[1])]
        self.variables = {str(v.fields.get("name")): v.fields for v in self.main.parts("env")}
        part.leave()
        template.leave()

    def as_spec(self) -> Opaque:
        """For the role that becomes the workers."""
        spec = self.main.take_all(*_AS_IN_A_POD) | self._resources() | self.pod.take_all("volumes")
        for field in ("livenessProbe", "readinessProbe", "startupProbe"):
            if self.main.take(field):
                self.main.warn(
                    "is not carried over: dsjob probes its agent, and finds hangs", field
                )
        for field in ("ports", "lifecycle"):
            if self.main.take(field):
                self.main.warn("is not carried over: dsjob starts and joins the ranks", field)
        contexts = [part.fields.get("securityContext") or {} for part in (self.main, self.pod)]
        if not any("runAsUser" in context for context in contexts):
            self.main.warn(
                "ran as its image's user, and will run as user 1000. For root, set "
                "workerTemplate.spec.securityContext.runAsUser to 0"
            )
        main = [{"name": MAIN_CONTAINER, **self.main.fields}] * bool(self.main.fields)
        pod = self.pod.fields | without_empty({"containers": main + self._sidecars})
        metadata = self.metadata.take_all("labels", "annotations")
        self.metadata.leave()
        return spec | {"workerTemplate": without_empty({"metadata": metadata, "spec": pod})}

    def snapshot(self) -> list[Opaque]:
        own = (
            self.main.fields,
            self.pod.fields,
            self.metadata.fields,
            {"containers": self._sidecars},
        )
        return list(copy.deepcopy(own))

    def leave(self, workers: list[Opaque], why: str) -> None:
        """Warn of all in which this role differs from the workers' `snapshot`."""
        for part, same in zip((self.main, self.pod, self.metadata), workers, strict=False):
            part.leave(why, same)
        if self._sidecars and self._sidecars != workers[-1]["containers"]:
            self.pod.warn(f"its other containers are not carried over: {why}", "containers")

    def _resources(self) -> Opaque:
        resources = self.main.part("resources")
        limits, requests = resources.part("limits"), resources.part("requests")
        asked = requests.take(GPU_RESOURCE)
        gpus = limits.take(GPU_RESOURCE, asked or 0)
        if not str(gpus).isdecimal():
            raise limits.refusal("must be a whole number", GPU_RESOURCE)
        if asked is not None and str(asked) != str(gpus):
            requests.warn(f"is not carried over: it must equal the limit, {gpus}", GPU_RESOURCE)
        amounts = {"limits": limits.fields, "requests": requests.fields, **resources.fields}
        return {"gpusPerWorker": int(gpus), "resources": without_empty(amounts)}


def without_empty(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value not in (None, {}, [])}
