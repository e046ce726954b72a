"""Which failures are a node's fault, what NVML reports, and whom the preflight check convicts."""

import asyncio
import ctypes
import dataclasses
import signal

import pytest

from dsjob_runtime import failures
from dsjob_runtime.agent.diagnosis import diagnose
from dsjob_runtime.agent.gpu_health import FaultReader
from dsjob_runtime.agent.gpus import _assigned_gpus
from dsjob_runtime.failures import Failure
from dsjob_runtime.launcher.agents import AgentConnection, Inbox
from dsjob_runtime.launcher.preflight import find_faulty_workers
from dsjob_runtime.launcher.suspects import Suspects, root_causes
from dsjob_runtime.retry import RetryPolicy, Rule
from dsjob_runtime.wire.protocol import Checked, Done, GpuFault
from dsjob_runtime.wire.report import History, Move, Replacement, Report
from tests import nvml

ECC = "torch.AcceleratorError: CUDA error: uncorrectable ECC error encountered"
NVLINK = "RuntimeError: CUDA error: uncorrectable NVLink error detected during the execution"
ILLEGAL = "RuntimeError: CUDA error: an illegal memory access was encountered"
UNHANDLED = "torch.distributed.DistBackendError: NCCL error in: x.cpp:1, unhandled system error"
ADAPTER = "host:7:9 [0] NCCL WARN NET/IB : mlx5_0:1 async fatal event: local catastrophic error"
LOST_PEER = "RuntimeError: [gloo/transport/tcp/pair.cc] Connection closed by peer"
BUG = "ValueError: a bad batch"
FRAMES = ["frame #1: c10::Error::Error"] * 60


@pytest.mark.parametrize(
    ("status", "lines", "symptom", "quoted"),
    [
        (1, [f"[rank3]: {ECC}", "For debugging consider ..."], "GPU error", ECC),
        (-signal.SIGABRT, [f"  what():  {ECC}", *FRAMES], "GPU error", ECC),
        (1, [ADAPTER, *FRAMES, UNHANDLED], "GPU error", "async fatal event"),
        (1, [NVLINK], "link error", NVLINK),
        (1, [ILLEGAL], "crash", ILLEGAL),
        (-signal.SIGSEGV, [], "crash", "SIGSEGV"),
        (1, [UNHANDLED], "no culprit", UNHANDLED),
        (-signal.SIGABRT, [f"what(): {LOST_PEER}", *FRAMES], "no culprit", "SIGABRT"),
        (1, [f"sample: {ECC}", BUG], "", BUG),
        (-signal.SIGKILL, [ECC], "", "SIGKILL"),
        (3, [], "", "code 3"),
    ],
)
def test_an_error_text_gives_its_symptom(status, lines, symptom, quoted):
    failure = diagnose("Rank 3", status, lines[-20:], False, lines[:-20])
    assert failure.symptom == symptom
    assert quoted in failure.message


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return ctypes.CDLL(nvml.build(tmp_path_factory.mktemp("nvml")))


@pytest.mark.parametrize(
    ("fault", "message", "fatal", "lasts"),
    [
        ("xid 79", "had Xid 79", True, False),
        ("xid 109", "had Xid 109", False, False),
        ("xid 31", None, None, False),  # the program's bad address
        ("ecc 5", "had 2 uncorrectable ECC error(s)", True, False),
        ("ecc 3", None, None, False),  # from before the worker started
        ("action 2", "needs a reboot of its node", True, True),
        ("error 15", "has fallen off the bus", True, True),
        ("error 3", None, None, False),  # a GPU without ECC
    ],
)
def test_nvml_names_the_faulty_gpu(library, tmp_path, monkeypatch, fault, message, fatal, lasts):
    monkeypatch.setenv("NVML_FAULTS", str(tmp_path))
    (tmp_path / "gpu-").write_text("ecc 3")
    reader = FaultReader(library, _assigned_gpus(library, {}))
    assert reader.read() == []
    (tmp_path / "gpu-").write_text(fault)
    expected = [GpuFault(f"GPU-made-up {message}", fatal)] if message else []
    assert reader.read() == expected
    assert reader.read() == (expected if lasts else [])


def raised(worker, text):
    failure = diagnose(f"Worker {worker}", 1, [text], oom_killed=False)
    return dataclasses.replace(failure, worker=worker)


def run_job(errors_on, rules=(), faults_on=lambda nodes: []):
    """Retry a job of three workers, moving them as asked. Return its end, and what it blames."""
    nodes, spare = {0: "a", 1: "b", 2: "c"}, iter("defghijklm")
    history, policy, retries, blamed = History(), RetryPolicy(3, list(rules)), 0, {}
    for attempt in range(1, 30):
        if not (causes := root_causes(errors_on(nodes), faults_on(nodes))):
            return "Succeeded", retries, blamed
        verdict = Suspects(history, nodes, attempt).judge(causes)
        decision = policy.decide(verdict.failure, retries, can_replace=bool(verdict.replacement))
        blamed = {node: when for node, when in blamed.items() if when not in history.withdrawn}
        retries = decision.retries_spent
        if not decision.retry:
            return decision.failure.reason, retries, blamed
        if decision.replace:
            history.moves.append(Move(attempt, verdict.failure.symptom))
            for worker in verdict.replacement.workers:
                blamed[nodes[worker]], nodes[worker] = attempt, next(spare)
    raise AssertionError("the job is retried for ever")


def on_node(bad, text, others=LOST_PEER):
    """The other workers fail first, as its victims."""

    def errors_on(nodes):
        culprits = [raised(worker, text) for worker, node in nodes.items() if node in bad]
        victims = [raised(worker, others) for worker, node in nodes.items() if node not in bad]
        return culprits and victims + culprits

    return errors_on


def on_worker(text):
    return lambda nodes: [raised(1, text)]


@pytest.mark.parametrize(
    ("errors_on", "outcome"),
    [
        (on_node("b", ECC), ("Succeeded", 0, {"b": 1})),
        (on_node("b", ECC, others=UNHANDLED), ("Succeeded", 0, {"b": 1})),
        (on_node("b", ECC, others=NVLINK), ("Succeeded", 0, {"b": 1})),
        (on_node("bd", NVLINK), ("Succeeded", 0, {"b": 1, "d": 2})),
        (on_node("b", ILLEGAL), ("Succeeded", 1, {"b": 2})),
        (on_node("b", BUG), ("ProgramError", 3, {})),
        (on_worker(ILLEGAL), ("ProgramError", 3, {})),
        (on_worker(ECC), ("ProgramError", 3, {})),
        (on_node("abc", ILLEGAL), ("ProgramError", 3, {})),
        (on_node("abc", NVLINK), ("HardwareFault", 3, {})),
        (on_node("abc", UNHANDLED), ("ProgramError", 3, {})),
    ],
)
def test_a_job_leaves_a_bad_node_and_a_bug_condemns_none(errors_on, outcome):
    assert run_job(errors_on) == outcome


@pytest.mark.parametrize(("fatal", "text", "attempt"), [(True, NVLINK, 1), (False, UNHANDLED, 2)])
def test_nvml_tells_the_culprit_among_ranks_with_the_same_error(fatal, text, attempt):
    def faults_on(nodes):
        return [(2, GpuFault("GPU-1 had an Xid", fatal))] if nodes[2] == "c" else []

    outcome = run_job(on_node("c", text, others=text), faults_on=faults_on)
    assert outcome == ("Succeeded", attempt - 1, {"c": attempt})


def test_rules_can_move_a_worker_or_keep_it_in_place():
    move, stay = Rule("ReplacePod", ["ProgramError"]), Rule("Retry", ["HardwareFault"])
    assert run_job(on_node("b", BUG), [move]) == ("Succeeded", 0, {"b": 1})
    assert run_job(on_worker(BUG), [move]) == ("ProgramError", 3, {})
    assert run_job(on_node("b", UNHANDLED), [move]) == ("ProgramError", 3, {})
    assert run_job(on_node("b", ECC), [stay]) == ("HardwareFault", 3, {})


@pytest.mark.parametrize(
    ("symptom", "workers", "moved"),
    [
        (failures.STALL, [1, 1], [1]),
        (failures.MISCALCULATION, [1, 1], [1]),
        (failures.STALL, [1, 0, 1, 0], []),
        (failures.SLOWNESS, [1, 0], [1, 0]),
    ],
)
def test_unexplained_faults_count_only_if_they_keep_to_one_node(symptom, workers, moved):
    suspects = Suspects(History(), {0: "a", 1: "b"}, attempt=1)
    faults = [suspects.count(Failure("Hang", "", worker, symptom=symptom)) for worker in workers]
    assert [fault.worker for fault in faults if fault] == moved


@pytest.mark.parametrize(("steps", "moves"), [([1, 2, 3, 4, 5, 6], 1), ([1, 2, 3, 3, 4], 2)])
def test_a_crash_that_follows_a_worker_moves_it_again_only_if_the_job_is_stuck(steps, moves):
    history, nodes, moved = History(), {0: "a", 1: "first"}, 0
    for attempt, history.furthest_step in enumerate(steps, 1):
        if Suspects(history, nodes, attempt).count(raised(1, ILLEGAL)):
            nodes[1], moved = f"node{attempt}", moved + 1
    assert (moved, history.withdrawn[0]) == (moves, 2)


@pytest.mark.parametrize("symptom", [failures.NVML_FAULT, failures.GPU_ERROR])
def test_an_unrelated_failure_clears_no_node(symptom):
    history = History(moves=[Move(1, symptom), Move(2, symptom)])
    verdict = Suspects(history, {1: "c"}, attempt=3).judge([raised(1, BUG)])
    assert (verdict.failure, history.withdrawn) == (raised(1, BUG), [])


@pytest.mark.parametrize(("step", "withdrawn"), [(0, [2]), (1000, [])])
def test_another_workers_crash_clears_a_node_only_if_leaving_it_did_not_help(step, withdrawn):
    history, nodes = History(), {0: "a", 1: "z"}
    for attempt in (1, 2):
        Suspects(history, nodes, attempt).count(raised(0, ILLEGAL))
    history.furthest_step = step
    Suspects(history, nodes, attempt=3).count(raised(1, ILLEGAL))
    assert history.withdrawn == withdrawn


def test_the_last_report_of_a_large_job_fits_whatever_it_asked_to_move():
    workers = list(range(2048))
    report = Report(1, stuck_workers=workers, replacement=Replacement(workers, certain=True))
    assert len(report.to_truncated_json()) <= 3000


def test_pairs_within_a_node_do_not_make_the_others_look_slow():
    nodes = dict(enumerate("abcabd"))

    async def check(groups):
        seconds = [0.002 if nodes[group[0]] == nodes[group[-1]] else 0.06 for group in groups]
        pairs = zip(groups, seconds, strict=True)
        return {worker: Checked(None, "", 0.1, time) for group, time in pairs for worker in group}

    assert asyncio.run(find_faulty_workers(nodes, check)).failures == []


def preflight(count, wrong=(), slow=(), slow_link=(), broken=(), flaky=()):
    """Check workers on a node each. Return the convicted, the warning and the number of rounds."""
    rounds = []

    def result(worker, group):
        bad = {*wrong, *(flaky if len(rounds) == 1 else ())}
        if worker in bad:
            return Checked("wrong", "GPU 0 computed a wrong matrix product")
        if worker in broken:
            return Checked("error", "GPU 0 raised RuntimeError")
        product = 1.0 if worker in slow else 0.1
        if {*bad, *broken} & set(group):
            return Checked("collective", "its collective lost its partner", product)
        return Checked(None, "", product, 1.0 if set(slow_link) & set(group) else 0.1)

    async def check(groups):
        rounds.append(groups)
        return {worker: result(worker, group) for group in groups for worker in group}

    outcome = asyncio.run(find_faulty_workers({n: f"node{n}" for n in range(count)}, check))
    convicted = [(failure.worker, failure.symptom) for failure in outcome.failures]
    return convicted, bool(outcome.warning), len(rounds)


@pytest.mark.parametrize(
    ("count", "problems", "expected"),
    [
        (5, {}, ([], False, 1)),
        (1, {"wrong": [0]}, ([(0, "failed check")], False, 2)),
        (2, {"wrong": [1]}, ([(1, "failed check")], False, 2)),
        (6, {"broken": [4]}, ([(4, "failed check")], False, 2)),
        (4, {"flaky": [1]}, ([], False, 2)),
        (4, {"slow": [2]}, ([(2, "slowdown")], False, 2)),
        (6, {"slow_link": [3]}, ([(3, "slowdown")], False, 2)),  # its first partner is cleared
        (4, {"wrong": [0, 1, 2]}, ([(None, "")], False, 2)),
        (4, {"broken": [0, 1, 2, 3]}, ([], True, 2)),  # the image's fault
    ],
)
def test_the_preflight_check_convicts_a_worker_that_fails_twice(count, problems, expected):
    assert preflight(count, **problems) == expected


def test_an_agent_that_floods_the_launcher_is_not_read_from():
    async def flood():
        inbox, agent = Inbox(), AgentConnection(None, None)
        puts = [asyncio.create_task(inbox.put_message(Done(), agent)) for _ in range(100)]
        await asyncio.wait(puts[:4])
        await inbox.get()
        await puts[4]
        return len(inbox), sum(put.done() for put in puts)

    assert asyncio.run(flood()) == (4, 5)
