"""Builds the images, with buildah where we are root and otherwise with Docker or Podman.

`python3 -m tests.cluster.images NAME...` installs the test cluster's programs and builds these
images ahead of the tests. It needs only the standard library.
"""

import os
import shutil
import ssl
import sys
import tempfile
from pathlib import Path

from tests.cluster.clusters import CACHE, ROOT, CommandFailed, OwnCluster, find_tool, run

_STORE = CACHE / "images"
_BUILDAH = ["unshare", "--mount", "buildah", "--root", _STORE / "root", "--runroot", _STORE / "run"]
_BASE = "localhost/dsjob-base:bookworm"


def tag(name):
    return f"localhost/dsjob-{name}:test"


def provide(cluster, name, again=False):
    """Build an image, load it on every node, and return its ID. `again` is for a new node."""
    image_id = build(name)
    if again or not cluster.has(image_id):
        _, save_command = _commands()
        with tempfile.TemporaryDirectory(dir=_STORE) as scratch:
            archive = Path(scratch, "image.tar")
            run(*save_command(image_id, tag(name), archive))
            cluster.load(archive, image_id)
    return image_id


def build(name):
    """Build an image, and return its ID.

    `trainer` has none of DeepSpeed's ops, and `trainer-full` has them prebuilt.
    """
    dockerfile = ROOT / "docker" / f"{name.removesuffix('-full')}.Dockerfile"
    if not dockerfile.exists():
        dockerfile = Path(__file__).parent / "images" / dockerfile.name
    command, _ = _commands()
    _STORE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=_STORE) as scratch:
        context, id_file = ROOT, Path(scratch, "id")
        if name == "prometheus":
            context = Path(shutil.copy(find_tool(name), scratch)).parent
        # With no compiler, a job fails if it needs an op that the image lacks.
        settings = ["DEVICE=cpu", "COMPILER=", "PIP_EXTRA_INDEX_URL"]
        if name == "trainer":
            settings.append("OPS=none")
        arguments = [word for setting in settings for word in ("--build-arg", setting)]
        run(*command, *arguments, "--iidfile", id_file, "-f", dockerfile, "-t", tag(name), context)
        return id_file.read_text().rpartition(":")[2]


def _commands():
    """Return the command that builds an image, and a function that gives the one to save it."""
    return _buildah() if not os.geteuid() and shutil.which("mmdebstrap") else _engine()


def _engine():
    if not (engine := shutil.which("docker") or shutil.which("podman")):
        raise CommandFailed("Building images needs Docker or Podman, or root with buildah")
    return [engine, "build"], lambda _, name, archive: [engine, "save", "-o", archive, name]


def _buildah():
    """Return buildah's commands. They need no registry: the base is built from Debian packages."""
    if _BASE not in run(*_BUILDAH, "images", "--format", "{{.Name}}:{{.Tag}}"):
        with tempfile.TemporaryDirectory(dir=_STORE) as scratch:
            files = Path(scratch, "base.tar")
            run("mmdebstrap", "--variant=apt", "--include=ca-certificates", "bookworm", files)
            container = run(*_BUILDAH, "from", "scratch").strip()
            run(*_BUILDAH, "add", container, files, "/")
            run(*_BUILDAH, "commit", "--rm", container, _BASE)

    command = [*_BUILDAH, "bud", "--layers", "--isolation", "chroot", "--pull-never"]
    command += ["--build-arg", f"BASE_IMAGE={_BASE}"]
    # The build trusts what this machine trusts, and sees its wheels, such as a CPU build of torch.
    host_paths = {
        "PIP_CERT": os.environ.get("PIP_CERT") or ssl.get_default_verify_paths().cafile,
        "PIP_FIND_LINKS": os.environ.get("PIP_FIND_LINKS"),
    }
    for variable, source in host_paths.items():
        if source and Path(source).exists():
            target = f"/run/{variable.lower()}"
            command += ["--volume", f"{source}:{target}:ro", "--build-arg", f"{variable}={target}"]
    # By ID, because a build in another checkout may have taken the name.
    push = [*_BUILDAH, "push"]
    return command, lambda image_id, name, file: [*push, image_id, f"docker-archive:{file}:{name}"]


if __name__ == "__main__":
    OwnCluster.install_tools()
    for image_name in sys.argv[1:]:
        build(image_name)
