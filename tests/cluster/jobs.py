"""Jobs and parts of jobs that several tests use."""

from tests.cluster import images
from tests.helpers import job


def small_job(name, command, **spec):
    """In an image that has Python and no MPI, which starts quickest."""
    defaults = {"workers": 2, "image": images.tag("operator"), "storage": {"claimName": "runs"}}
    return job(name, command=command, **(defaults | spec))


GATED = {"spec": {"schedulingGates": [{"name": "example.com/until-the-test-says"}]}}
ONE_A_NODE = {
    "spec": {
        "affinity": {
            "podAntiAffinity": {
                "requiredDuringSchedulingIgnoredDuringExecution": [
                    {
                        "topologyKey": "kubernetes.io/hostname",
                        "labelSelector": {"matchLabels": {"dsjob.io/role": "worker"}},
                        "matchLabelKeys": ["dsjob.io/job"],
                    }
                ]
            }
        }
    }
}

VALUES = {"jobs.holdSeconds": 4, "operator.resyncSeconds": 5}  # of the chart, in the tests
