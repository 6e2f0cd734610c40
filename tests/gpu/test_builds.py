"""The recipes on real sources, through `@local`. Each takes minutes on 16 cores, and needs root.

With no network, BUILD_INPUTS names a folder of all the wheels and sdists, uv's among them.
"""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from support.project import Project
from support.sources import builds_in, locked_builds, stored, venv_table
from support.wheels import make_wheel

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

REQUIRED = 'gpu = "required"'
# Unoptimised code compiles in a fraction of the time. This option needs CUDA 13.
HASTY = "--Ofast-compile=max"
UNOPTIMISED = " ".join(f"-DCMAKE_{name}_FLAGS_RELEASE=-DNDEBUG" for name in ("C", "CXX", "CUDA"))
HASTY_NVCC = f'env.NVCC_APPEND_FLAGS = "{HASTY}"'
LEAN_LLAMA = f'env.CMAKE_ARGS = "{UNOPTIMISED} -DGGML_CUDA_FA=OFF -DLLAVA_BUILD=OFF"'
OF_TORCH = (
    "torch torchgen functorch nvidia sympy mpmath networkx jinja2 markupsafe filelock fsspec "
    "typing_extensions.py"
)


class Builder:
    """A project whose one venv has one package, which is built on this machine."""

    def __init__(self, project, folder):
        self.project, self.folder = project, folder
        self.python, self.beside = folder / "venv/bin/python", []
        project.inventory(("@local", {}), roles=["app"], provision_state_dir=f"{folder}/state")

    def borrow_torch(self, python):
        """It is gigabytes, so the venv links that interpreter's. Returns the key that lets it."""
        ask = "import site; print(site.getsitepackages()[0])"
        site = Path(subprocess.check_output([python, "-c", ask], text=True).strip())
        (links := self.folder / "torch").mkdir()
        for name in OF_TORCH.split():
            (links / name).symlink_to(site / name)
        wheel = make_wheel(self.project.root, "borrowed", files={"borrowed.pth": f"{links}\n"})
        self.beside.append(f"./{wheel.name}")
        return 'exclude = ["torch"]'

    def run(self, command, package, keys="", recipe=None, venv=""):
        if inputs := os.environ.get("BUILD_INPUTS"):
            venv += f'\nindex = false\nfind_links = ["{inputs}"]'
        table = f'[[builds]]\npackage = "{package}"\nrecipe = "{recipe or package}"\nalways = true'
        # PyCUDA imports NumPy without requiring it.
        text = venv_table([package, "numpy", *self.beside], venv, self.folder / "venv")
        self.project.role("app", f"{text}{table}\n{keys}")
        result = self.project.provision(command, expect=None)
        print(result.err, result.out, self.project.run("provision", "logs", "inv.py").out[-6000:])
        return result

    def build(self, command, package, keys="", has_code=True, **more):
        """The checks of a build that succeeds, for this GPU alone, and once."""
        project, result = self.project, self.run(command, package, keys, **more)
        assert result.code == 0
        assert [title.split()[0] for _, title in builds_in(result)] == [package]
        [wheel] = locked_builds(project)[0]["wheels"]
        shutil.copy(stored(project, wheel), project.root / wheel["filename"])
        [held] = project.run("provision", "inspect", wheel["filename"], "--json").json["wheels"]
        print(wheel, held)
        assert held["sass"] == [result.device()["facts"]["gpu"]] * has_code
        assert builds_in(project.provision("build")) == []
        return result.checks()

    def with_the_gpu_hidden(self):
        result = self.project.provision("verify", env={"CUDA_VISIBLE_DEVICES": ""}, expect=1)
        print(result.out)
        assert result.causes() == ["gpu-not-visible"]
        return result.checks()


@pytest.fixture
def builder(tmp_path):
    # The build user cannot enter pytest's own folders.
    folder = Path(tempfile.mkdtemp(prefix="provision-test-"))
    folder.chmod(0o755)
    yield Builder(Project(tmp_path), folder)
    shutil.rmtree(folder, ignore_errors=True)


def source_in(variable):
    """For a package whose source PyPI lacks."""
    folder = os.environ.get(variable) or pytest.skip(f"{variable} is not set")
    return f'source = "{folder}"'


def test_cupy_builds_from_its_sdist(builder):
    checks = builder.build("apply", "cupy")
    assert [checks[f"cupy-{name}"] for name in ("kernel", "matmul", "sparse")] == ["passed"] * 3


def test_torchvision_builds_against_the_venvs_torch(builder):
    headers = {"JPEG": "/usr/include/jpeglib.h", "PNG": "/usr/include/png.h"}
    env = [f"TORCHVISION_USE_{name} = {int(Path(h).exists())}" for name, h in headers.items()]
    keys = f"{source_in('TORCHVISION_SOURCE')}\nenv = {{ {', '.join(env)} }}"
    assert builder.build("build", "torchvision", keys)["torchvision-nms"] == "passed"


def test_pycuda(builder):
    checks = builder.build("apply", "pycuda", 'env.CXXFLAGS = "-O0"', False, venv=REQUIRED)
    assert checks["pycuda-kernel"] == checks["pycuda-compile"] == "passed"
    hidden = builder.with_the_gpu_hidden()
    assert hidden["pycuda-kernel"] == hidden["pycuda-compile"] == "failed"


def test_llama_cpp_python(builder):
    keys = f"{LEAN_LLAMA}\n{HASTY_NVCC}"
    checks = builder.build("apply", "llama-cpp-python", keys, venv=REQUIRED)
    assert checks["llama-cpp-cuda"] == checks["llama-cpp-logits"] == "passed"
    assert builder.with_the_gpu_hidden()["llama-cpp-logits"] == "failed"


def test_bitsandbytes(builder, gpu_python):
    keys = f"{source_in('BITSANDBYTES_SOURCE')}\n{HASTY_NVCC}"
    venv = f"{REQUIRED}\n{builder.borrow_torch(gpu_python)}"
    checks = builder.build("apply", "bitsandbytes", keys, venv=venv)
    assert checks["bitsandbytes-cuda"] == checks["bitsandbytes-quantize"] == "passed"
    assert builder.with_the_gpu_hidden()["bitsandbytes-quantize"] == "failed"


def test_a_few_modules_of_opencv(builder):
    options = f"{UNOPTIMISED} -DCUDA_NVCC_FLAGS={HASTY} -DCPU_DISPATCH= -DWITH_OPENCL=OFF"
    # The type stubs refer to the module features.
    options += " -DBUILD_LIST=cudev,cudaarithm,features,python3"
    keys = f'env = {{ WITH_CUDNN = 0, WITH_GSTREAMER = 0, CMAKE_ARGS = "{options}" }}'
    venv = 'features = ["opencv_cuda"]'
    checks = builder.build("apply", "opencv-contrib-python", keys, recipe="opencv", venv=venv)
    assert checks["opencv-cuda"] == checks["opencv-kernel"] == "passed"
    hidden = builder.project.provision("verify", env={"CUDA_VISIBLE_DEVICES": ""}, expect=1)
    print(hidden.out)
    assert hidden.checks()["opencv-kernel"] == "failed"


@pytest.mark.parametrize(
    ("package", "module", "check"),
    [
        ("llama-cpp-python", "llama_cpp", "llama-cpp-cuda"),
        ("bitsandbytes", "bitsandbytes", "bitsandbytes-cuda"),
    ],
)
def test_a_cpu_build(builder, verify, gpu_python, package, module, check):
    """As pip makes it: refused where the GPU is required, and otherwise a warning."""
    keys, venv = LEAN_LLAMA, ""
    if package == "bitsandbytes":
        keys, venv = source_in("BITSANDBYTES_SOURCE"), builder.borrow_torch(gpu_python)
    keys += '\nrequires = ["cmake", "ninja"]'
    refused = builder.run("apply", package, keys, "pep517", f"{REQUIRED}\n{venv}")
    assert (refused.code, refused.causes()) == (1, ["cpu-only-wheel"])
    assert any(f'recipe = "{package}"' in finding["fix"] for finding in refused.findings())
    warned = builder.run("apply", package, keys, "pep517", venv)
    assert warned.code == 0 and "cpu-only-wheel" in warned.causes(severity="warning")
    verified = verify("--import", module, python=builder.python)
    assert (verified.status[check], verified.causes) == ("failed", ["cpu-only-wheel"])
