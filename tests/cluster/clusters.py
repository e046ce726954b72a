"""The clusters that tests, benchmarks and the demo can use. None is the current kube context."""

import json
import os
import platform
import shlex
import shutil
import subprocess
import zlib
from pathlib import Path

# Not from tests.helpers: `python3 -m tests.cluster.images` runs before pytest is installed.
ROOT = Path(__file__).parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "dsjob")
TOOLS = CACHE / "cluster" / "tools"
_SCRIPT = Path(__file__).parent / "own" / "cluster.sh"


class CommandFailed(Exception):
    pass


def run(*command, stdin=None, **options):
    done = subprocess.run(
        list(map(str, command)), input=stdin or "", capture_output=True, text=True, **options
    )
    if done.returncode:
        raise CommandFailed(f"{done.stdout[-3000:]}{done.stderr[-6000:]}\nfrom: {done.args}")
    return done.stdout


def find_tool(name):
    """Find a program, preferring the cluster's own: Debian's Prometheus can't discover pods."""
    return shutil.which(name, path=f"{TOOLS / 'bin'}{os.pathsep}{os.environ['PATH']}")


class Cluster:
    """Runs kubectl and Helm. Subclasses define how commands and images reach the cluster."""

    def kubectl(self, *arguments, stdin=None):
        return run(*self.command("kubectl"), *arguments, stdin=stdin)

    def helm(self, *arguments):
        return run(*self.command("helm"), *arguments)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "-o", "json"))

    def apply(self, *manifests, flags=()):
        documents = "\n".join(map(json.dumps, manifests))
        return self.kubectl("apply", *flags, "-f", "-", stdin=documents)

    def has(self, image_id):
        return False


class OwnCluster(Cluster):
    """Real Kubernetes in namespaces of its own: see own/cluster.sh."""

    def __init__(self, purpose, **settings):
        self.state = CACHE / "cluster" / f"{purpose}-{zlib.crc32(bytes(ROOT)):08x}"
        variables = {"K8S_STATE_DIR": self.state, "K8S_TOOLS_DIR": TOOLS, **settings}
        self.script = ["env", *(f"{name}={value}" for name, value in variables.items()), _SCRIPT]

    @staticmethod
    def obstacle():
        """Return why this machine can't run the cluster, or None if it can."""
        if platform.system() != "Linux" or os.geteuid():
            return "it needs root on Linux"
        if not Path("/sys/fs/cgroup/memory/tasks").exists():
            return "it needs cgroup v1"
        if missing := [name for name in ("apt-get", "micromamba") if not shutil.which(name)]:
            return f"it needs {' and '.join(missing)} to fetch its programs"
        return None

    @classmethod
    def install_tools(cls):
        if not ((TOOLS / "images" / "busybox.tar").exists() and shutil.which("buildah")):
            run(*cls("tools").script, "install")

    def up(self, *flags, reuse=False):
        self.install_tools()
        if not (
            reuse
            and subprocess.run([*self.script, "exec", "true"], capture_output=True).returncode == 0
        ):
            self.down()
            run(*self.script, "up", *(flags or ("--nodes", 2)))

    def down(self):
        run(*self.script, "down")

    def command(self, program):
        return [*map(str, self.script), "exec", program]

    def has(self, image_id):
        return (self.state / f"loaded-{image_id}").exists()

    def load(self, archive, image_id):
        run(*self.script, "load", archive)
        (self.state / f"loaded-{image_id}").touch()


class NamedCluster(Cluster):
    """A context that the user named. `loader` is a command that takes an image's archive."""

    def __init__(self, context, loader=None, kubeconfig=None):
        if not loader and not context.startswith("kind-"):
            raise CommandFailed("Set DSJOB_TEST_LOAD to a command that loads an image's archive")
        kind = ["kind", "load", "image-archive", "--name", context.removeprefix("kind-")]
        self._loader = shlex.split(loader) if loader else kind
        self._context = context
        self._flags = ["--kubeconfig", str(kubeconfig)] if kubeconfig else []

    def command(self, program):
        flag = "--kube-context" if program == "helm" else "--context"
        return [program, *self._flags, flag, self._context]

    def load(self, archive, image_id):
        run(*self._loader, archive)


class KindCluster(NamedCluster):
    """A cluster that kind creates, with a kubeconfig of its own."""

    def __init__(self, purpose):
        self._name = f"dsjob-{purpose}"
        self._folder = CACHE / "kind" / purpose
        self._own = ["--name", self._name, "--kubeconfig", self._folder / "kubeconfig"]
        super().__init__(f"kind-{self._name}", kubeconfig=self._folder / "kubeconfig")

    def up(self):
        self.down()
        (self._folder / "shared").mkdir(parents=True, exist_ok=True)
        config = Path(__file__).with_name("kind.yaml")
        run(
            "kind",
            "create",
            "cluster",
            *self._own,
            "--config",
            config,
            "--wait",
            "3m",
            cwd=self._folder,
        )

    def down(self):
        run("kind", "delete", "cluster", *self._own)
