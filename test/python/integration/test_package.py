"""What an installed package promises."""

import ast
import inspect
import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torch_jagged

ROOT = Path(__file__).parents[3]
PACKAGE = Path(torch_jagged.__file__).parent


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_another_torch_is_refused_before_any_library_loads():
    done = python("import torch; torch.__version__ = '2.9.1+cpu'; import torch_jagged")
    built_for = torch.__version__.partition("+")[0]
    assert (
        f"ImportError: torch_jagged was built for torch {built_for}, but torch 2.9.1" in done.stderr
    )
    assert "pip install --force-reinstall" in done.stderr


def test_torch_is_the_only_dependency():
    done = python("""
import sys
sys.modules.update(dict.fromkeys(["numpy", "pyarrow", "safetensors", "transformers"]))
import torch_jagged
assert torch_jagged.collate([[1, 2], [3]]).sum(1).tolist() == [3, 3]
""")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("site", ["environment", "user"])
def test_an_isolated_build_uses_the_installed_torch(site, tmp_path):
    """Its variant is on no index. The isolation is pip's, and a script stands in for CMake."""
    shared = ["--system-site-packages"] * (site == "user")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", *shared, tmp_path], check=True)
    base = tmp_path / "user" if site == "user" else tmp_path
    installed = base / "lib/python{}.{}/site-packages/torch".format(*sys.version_info)
    overlay, source = tmp_path / "overlay", tmp_path / "source"
    for folder in (installed, overlay, source):
        folder.mkdir(parents=True)
    (installed / "__init__.py").write_text(
        "__version__ = '2.11.0+cu126'\nclass version: cuda = '12.6'"
    )
    (overlay / "sitecustomize.py").write_text(
        "import sys; sys.path[:] = [p for p in sys.path if 'site-packages' not in p]"
    )
    for name in ("setuptools", "_distutils_hack"):
        (overlay / name).symlink_to(Path(torch.__file__).parents[1] / name)
    (overlay / "cmake").write_text('#!/bin/sh\necho "$@"')
    (overlay / "cmake").chmod(0o755)
    shutil.copy(ROOT / "setup.py", source)
    shutil.copytree(ROOT / "cmake", source / "cmake")

    script = """
import setuptools
def setup(**options):
    print(options["setup_requires"], options["install_requires"], options["options"], flush=True)
    build = options["cmdclass"]["build_ext"](setuptools.Distribution())
    build.inplace = True
    build.run()
setuptools.setup = setup
__import__("runpy").run_path("setup.py")
"""
    isolation = {"PYTHONPATH": overlay, "PYTHONNOUSERSITE": "1", "PATH": overlay}
    env = os.environ | isolation | {"PYTHONUSERBASE": base, "FORCE_CUDA": "0"}
    env["JAGGED_LOCAL_VERSION"] = "1"
    printed = subprocess.check_output(
        [tmp_path / "bin/python", "-c", script], cwd=source, env=env, text=True
    )
    assert "[] ['torch==2.11.0']" in printed
    assert "'+torch2.11.0'" in printed
    assert f"-DTORCH_ROOT={installed} " in printed


def test_the_release_builds_for_every_supported_torch():
    bounds = re.search(r"torch>=2\.(\d+),<2\.(\d+)", (ROOT / "setup.py").read_text()).groups()
    matrix = re.search(r"torch: (\[.*\])", (ROOT / ".github/workflows/release.yml").read_text())
    assert ast.literal_eval(matrix[1]) == [f"2.{minor}" for minor in range(*map(int, bounds))]


def test_every_public_function_documents_its_arguments():
    modules = (torch_jagged, torch_jagged.distributed, torch_jagged.huggingface)
    public = [getattr(module, name) for module in modules for name in module.__all__]
    assert [item for item in public if not item.__doc__] == []
    missing = [
        (function.__name__, argument)
        for function in [*filter(inspect.isfunction, public), torch_jagged.TokenBudgetSampler]
        for argument in inspect.signature(function).parameters
        if not re.search(rf"^ +{argument}: ", function.__doc__, re.M)
    ]
    assert missing == []


def test_the_api_page_has_every_name_and_schema():
    page = " ".join((ROOT / "docs/api.md").read_text().split())
    assert [name for name in torch_jagged.__all__ if not re.search(rf"`{name}\b", page)] == []
    names = (n for n in torch._C._dispatch_get_all_op_names() if re.match("jagged::[^_]", n))
    schemas = (str(getattr(torch.ops.jagged, name[8:]).default._schema)[8:] for name in names)
    assert [
        schema for schema in schemas if schema.replace("1.0000000000000001e", "1e") not in page
    ] == []


def test_a_cpp_program_builds_and_runs_without_python(tmp_path):
    configure = ["-S", ROOT / "examples/cpp", "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={PACKAGE}"]
    subprocess.run(["cmake", *configure], check=True)
    subprocess.run(["cmake", "--build", tmp_path], check=True)
    assert "gradient" in subprocess.check_output(tmp_path / "pooling", text=True)
    lister = "otool -L" if sys.platform == "darwin" else "ldd"
    lines = subprocess.getoutput(f"{lister} {tmp_path}/pooling").splitlines()
    libraries = [Path(line.split()[0]).stem for line in lines]
    assert "libtorch_jagged" in libraries
    assert [name for name in libraries if "python" in name] == []


def test_the_wheel_lists_every_subpackage():
    listed = re.findall(r'"torch_jagged\.(\w+)",', (ROOT / "pyproject.toml").read_text())
    assert sorted(listed) == sorted(path.parent.name for path in PACKAGE.glob("*/__init__.py"))


def test_new_files_name_the_released_path():
    x = torch_jagged.collate([[1, 2], [3]])
    assert b"ctorch_jagged._storage\nrebuild\n" in pickle.dumps(x, protocol=2)


def test_no_module_imports_from_the_package_itself():
    """The linter of the layers cannot tell such an import from one of `_C`."""
    names = {
        alias.name
        for path in PACKAGE.glob("*/**/*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and not node.module
        for alias in node.names
        if node.level == len(path.relative_to(PACKAGE).parts)
    }
    assert names == {"_C"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_uses(source):
    """Private modules of torch, and private attributes of whatever may be one of its objects."""
    ours = re.compile(
        r"(self|cls|_ops|torch\.ops\.jagged)\.\w+|.*\.(_has_\w+_first|_shown_lengths)"
    )
    of_transformers = ("_pad_token_tensor", "_get_default_generation_params")
    of_namedtuple = ("_fields", "_make", "_replace")
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for path in (prefix + alias.name for alias in node.names):
                if path.startswith("torch.") and any(map(is_private, path.split("."))):
                    yield path
        elif isinstance(node, ast.Attribute):
            hidden = is_private(node.attr) or node.attr == "node"  # a SymInt's
            if (
                hidden
                and node.attr not in (*of_transformers, *of_namedtuple)
                and not ours.fullmatch(ast.unparse(node))
            ):
                yield ast.unparse(node)
        elif isinstance(node, ast.Call):
            by_name = ("getattr", "hasattr", "setattr", "import_module", "__import__")
            if ast.unparse(node.func).endswith(by_name):
                texts = [str(a.value) for a in node.args if isinstance(a, ast.Constant)]
                for text in texts:
                    if re.match(r"(torch(\.\w+)*\.)?_[^_]", text) and text not in of_namedtuple:
                        yield text


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch import _C",
        "from torch.utils._pytree import tree_map",
        "torch._C.TensorBase",
        "F._canonical_mask(x)",
        "x._base",
        "size.node.is_nested_int()",
        "getattr(torch, '_C')",
        "importlib.import_module('torch._guards')",
    ],
)
def test_private_uses_are_recognised(source):
    assert list(private_uses(source))


def test_each_file_that_uses_private_parts_of_torch_says_why():
    """Only the layers from the scope down may do so."""
    allowed = ("_tensor", "_patches", "_compile", "_attention", "_scope")
    sources = {path: path.read_text() for path in PACKAGE.rglob("*.py")}
    assert len(sources) > 10
    assert [
        (path.name, use)
        for path, source in sources.items()
        if path.parent.name not in allowed or "Private parts of torch" not in source
        for use in private_uses(source)
    ] == []
