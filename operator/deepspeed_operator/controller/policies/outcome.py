"""How a job ends."""

from deepspeed_operator.api.status import LastFailure, Result, Status
from deepspeed_operator.controller.job import Job
from deepspeed_operator.controller.observed import Crew
from deepspeed_operator.job_files import STORAGE_DIR, output_dir
from dsjob_runtime import failures
from dsjob_runtime.rank.records import NO_IMPROVEMENT
from dsjob_runtime.wire import exits
from dsjob_runtime.wire.report import Report

DISMISSED = (exits.SUCCEEDED, exits.JOB_FAILED)


def launchers_verdict(job: Job, status: Status, crew: Crew, report: Report | None) -> Status | None:
    """Workers end with the code that the launcher gave them, so they can speak for a lost one."""
    gone = not (crew.launcher and crew.launcher.alive)  # else its last report is worth the wait
    witnesses = [*crew.strangers, *(crew.members if gone else ())]
    code = next((p.exit.code for p in witnesses if p.exit and p.exit.code in DISMISSED), None)
    if code is None and gone and report:
        code = {"succeeded": exits.SUCCEEDED, "failed": exits.JOB_FAILED}.get(report.state)
    if code == exits.SUCCEEDED:
        figures = vars(report.result) if report and report.result else {}
        output = output_dir(job.spec, job.name, STORAGE_DIR)
        result = Result.model_validate({"output": output, **figures}, by_name=True)
        reason, message = "Succeeded", "Every rank succeeded"
        if result.reason == NO_IMPROVEMENT:
            reason, message = result.reason, "Stopped early: the validation loss no longer fell"
        return status.but(result=result).in_phase("Succeeded", reason, message)
    if code == exits.JOB_FAILED:
        if report and report.state == "failed" and status.last_failure:
            return failed(status, status.last_failure)
        message = (
            "The job failed, and the launcher's report of why was lost. See its workers' logs."
        )
        return failed_for(status, failures.PROGRAM_ERROR, message)
    return None


def failed(status: Status, failure: LastFailure) -> Status:
    return status.but(last_failure=failure).in_phase("Failed", failure.reason, failure.message)


def failed_for(status: Status, reason: str, message: str) -> Status:
    return failed(status, LastFailure(reason=reason, message=message))
