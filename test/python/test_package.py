"""What an installed package promises."""

import re
import subprocess
import sys
from pathlib import Path

import torch

import torch_jagged

ROOT = Path(__file__).parents[2]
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
    libraries = re.findall(r"^\s*(\S+) =>", subprocess.getoutput(f"ldd {tmp_path}/pooling"), re.M)
    assert "libtorch_jagged.so" in libraries
    assert [name for name in libraries if "python" in name] == []
