import functools
import hashlib
import importlib.metadata
import subprocess
import sys
import tarfile

import pytest

from official_ext.common.errors import ReportedError, UserError
from official_ext.distribute import install_horovod

SETUP = """
config = 'RelWithDebInfo'
cmake_args = ['-DCMAKE_BUILD_TYPE=' + config]
cmake_build_args = ['--config', config]
arguments = dict(setup_requires=require_list if is_build_action() else [], name='horovod')
"""
TARGET = """
list(APPEND TF_SOURCES "${PROJECT_SOURCE_DIR}/horovod/tensorflow/mpi_ops.cc")
list(APPEND TF_SOURCES "${PROJECT_SOURCE_DIR}/horovod/tensorflow/xla_mpi_ops.cc")
"""
OPS = """
// Forward declaration of AsGpuStreamValue
GpuStreamHandle AsGpuStreamValue(Stream* stream);
#include "tensorflow/compiler/xla/stream_executor/stream.h"
"""
GLOO = """
  gloo_iface_ = gloo_iface;
  attr device_attr;
  device_attr.iface = gloo_iface_;
  }

  attr device_attr;
  device_attr.iface = gloo_iface_;
"""


def write(path, text="#!/bin/sh\n"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def write_nvcc(path, version):
    write(path, f"#!/bin/sh\necho 'Cuda compilation tools, release {version}, V{version}.88'")


def write_pips_nccl(tmp_path):
    write(tmp_path / "site/nvidia_nccl_cu12-2.27.0.dist-info/METADATA", "Name: nvidia-nccl-cu12")
    for name in ("include/nccl.h", "lib/libnccl.so.2"):
        write(tmp_path / "site/nvidia/nccl" / name)


@pytest.fixture
def source(tmp_path):
    root = tmp_path / "horovod-0.28.1"
    write(root / "setup.py", SETUP)
    write(root / "horovod/tensorflow/CMakeLists.txt", TARGET)
    write(root / "horovod/tensorflow/mpi_ops.cc", OPS)
    write(root / "horovod/common/gloo/gloo_context.cc", GLOO)
    return root


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """The environment of a machine that has no tools until a test writes them."""
    found = functools.partial(importlib.metadata.distributions, path=[str(tmp_path / "site")])
    monkeypatch.setattr(importlib.metadata, "distributions", found)
    monkeypatch.setattr(install_horovod, "SYSTEM_PREFIXES", ())
    monkeypatch.setattr(install_horovod, "tensorflow_cuda", lambda: "12.5")
    return {"PATH": str(tmp_path / "bin"), "CUDA_HOME": str(tmp_path / "cuda")}


def test_only_the_archive_with_the_pinned_hash_is_unpacked(source, tmp_path, monkeypatch):
    archive = tmp_path / "source.tar.gz"
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(source, source.name)
    digest = hashlib.sha256(archive.read_bytes()).hexdigest()
    with pytest.raises(UserError, match=f"source.tar.gz .* {digest}"):
        install_horovod.unpack(archive, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    monkeypatch.setattr(install_horovod, "SOURCE_SHA256", digest)
    assert (install_horovod.unpack(archive, tmp_path / "out") / "setup.py").read_text() == SETUP


def test_patching(source):
    install_horovod.apply_patches(source)
    target = (source / "horovod/tensorflow/CMakeLists.txt").read_text()
    assert "/mpi_ops.cc" in target
    assert "xla_mpi_ops" not in target
    ops = (source / "horovod/tensorflow/mpi_ops.cc").read_text()
    assert "tensorflow/compiler/xla" not in ops
    assert ops.index('#include "xla/stream_executor/stream.h"') < ops.index("platform_specific_handle")
    gloo = (source / "horovod/common/gloo/gloo_context.cc").read_text()
    assert gloo == GLOO.removesuffix("gloo_iface_;\n") + "global_context.gloo_iface_;\n"
    setup = {}
    exec((source / "setup.py").read_text(), setup)
    assert {"-DCMAKE_POLICY_VERSION_MINIMUM=3.5", "-DCMAKE_BUILD_TYPE=RelWithDebInfo"} < {*setup["cmake_args"]}
    assert setup["arguments"]["setup_requires"] == []


def test_a_patch_that_does_not_apply_is_an_error(source):
    write(source / "horovod/tensorflow/mpi_ops.cc", "int other;")
    with pytest.raises(ReportedError, match=r"mpi_ops\.cc"):
        install_horovod.apply_patches(source)


@pytest.mark.parametrize(
    ("present", "variables", "libraries"),
    [
        ([], {}, "Gloo"),
        (["bin/mpicxx"], {}, "Gloo, MPI"),
        (["bin/mpicxx"], {"HOROVOD_WITHOUT_MPI": "1"}, "Gloo"),
        ([], {"HOROVOD_WITH_MPI": "1"}, "Gloo, MPI"),
        (["cuda/include/nccl.h"], {}, "Gloo"),
        (["cuda/bin/nvcc", "cuda/include/nccl.h"], {}, "Gloo, NCCL"),
        (["bin/nvcc", "include/nccl.h", "bin/mpicxx"], {}, "Gloo, MPI, NCCL"),
        (["bin/nvcc", "include/nccl.h", "bin/mpicxx"], {"HOROVOD_GPU_OPERATIONS": "MPI"}, "Gloo, MPI"),
    ],
)
def test_libraries_follow_the_machine_unless_the_user_chooses(tmp_path, machine, present, variables, libraries):
    for name in present:
        write_nvcc(tmp_path / name, "12.8") if name.endswith("nvcc") else write(tmp_path / name)
    options = install_horovod.build_options(machine | variables)
    assert install_horovod.describe(options) == libraries
    assert ("HOROVOD_WITH_MPI" in options) != ("HOROVOD_WITHOUT_MPI" in options)


def test_mpi_without_its_headers_is_left_out(tmp_path, machine):
    write(tmp_path / "bin/mpicxx", "#!/bin/sh\nread line; case $line in *mpi.h*) exit 1;; esac")
    assert install_horovod.describe(install_horovod.build_options(machine)) == "Gloo"


def test_pips_nccl_comes_before_the_systems_and_needs_no_link(tmp_path, machine, source):
    write_nvcc(tmp_path / "cuda/bin/nvcc", "12.5")
    write(tmp_path / "cuda/include/nccl.h")
    write_pips_nccl(tmp_path)
    options = install_horovod.build_options(machine)
    assert options["HOROVOD_NCCL_HOME"] == str(tmp_path / "site/nvidia/nccl")
    assert (options["HOROVOD_GPU_OPERATIONS"], options["HOROVOD_NCCL_LINK"]) == ("NCCL", "SHARED")
    write(source / "cmake/Modules/FindNCCL.cmake", 'set(NCCL_LIBNAME "nccl")')
    install_horovod.apply_patches(source, install_horovod.patches_for(options))
    assert "libnccl.so.2" in (source / "cmake/Modules/FindNCCL.cmake").read_text()


@pytest.mark.parametrize(
    ("toolkits", "variables", "chosen", "warning"),
    [
        ({}, {}, None, "without nvcc"),
        ({"cuda": "12.9"}, {}, "cuda", ""),
        ({"cuda": "13.0"}, {}, None, "is CUDA 13.0, but TensorFlow was built with 12.5, so NCCL is left out"),
        ({"cuda": "13.0", "cuda-12.4": "12.4"}, {}, "cuda-12.4", ""),
        ({"cuda": "13.0"}, {"HOROVOD_GPU_OPERATIONS": "NCCL"}, "cuda", "must support both"),
    ],
)
def test_nvcc_must_have_tensorflows_major_version(tmp_path, machine, toolkits, variables, chosen, warning):
    write_pips_nccl(tmp_path)
    for name, version in toolkits.items():
        write_nvcc(tmp_path / name / "bin/nvcc", version)
    build = install_horovod.choose(machine | variables)
    assert build.options.get("HOROVOD_CUDA_HOME") == (chosen and str(tmp_path / chosen))
    assert warning in build.warning and bool(warning) == bool(build.warning)


def test_tensorflows_cuda_version_is_the_one_that_it_reports():
    import tensorflow as tf

    reported = tf.sysconfig.get_build_info().get("cuda_version", "")
    assert install_horovod.tensorflow_cuda().split(".") == reported.split(".")[:2]


def test_the_cache_key_follows_tensorflow_and_build_options_only(machine):
    def key(tensorflow="2.20.0", **variables):
        return install_horovod.build_key(install_horovod.build_options(machine | variables), tensorflow)

    assert len({key(), key("2.20.1"), key(HOROVOD_WITH_MPI="1"), key(HOROVOD_GPU_OPERATIONS="NCCL")}) == 4
    assert key(HOROVOD_RANK="3", HOME="elsewhere") == key()


def test_missing_build_tools_are_named(tmp_path, machine):
    write(tmp_path / "bin/make")
    with pytest.raises(UserError, match=r"needs cmake and a C\+\+ compiler,"):
        install_horovod.require_build_tools(machine)
    write(tmp_path / "bin/cmake")
    write(tmp_path / "bin/g++")
    install_horovod.require_build_tools(machine)
    with pytest.raises(UserError, match=r"needs a C\+\+ compiler,"):
        install_horovod.require_build_tools(machine | {"CXX": "absent++"})


@pytest.mark.slow
def test_the_installer_does_not_load_tensorflow(pytestconfig):
    code = f"import sys, {install_horovod.__name__} as m; m.installed_key(); print('tensorflow' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=pytestconfig.rootpath) == b"False\n"
