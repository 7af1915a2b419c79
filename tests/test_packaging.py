import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_the_wheel_holds_every_module_and_runs_outside_the_checkout(mixtral, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    ignored = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, source, symlinks=True, ignore=ignored)
    # By way of an sdist, which drops the package's two links.
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True)
    with zipfile.ZipFile(next((source / "dist").glob("*.whl"))) as wheel:
        wheel.extractall(site)
        packed = {name for name in wheel.namelist() if name.endswith(".py")}
    assert packed == {
        (Path(folder) / name).relative_to(source).as_posix()
        for folder, _, names in os.walk(source / "neuron_mixtral", followlinks=True)
        for name in names
        if name.endswith(".py")
    }

    program = (
        "import neuron_mixtral.compile.cache as cache, neuron_mixtral as nm, sys;"
        "assert cache.__file__.startswith(sys.argv[2]);"
        "model = nm.NeuronMixtral.from_pretrained(sys.argv[1], backend='sim', dtype='float32',"
        " max_length=8, cache_dir='cache');"
        "print(model.generate([3, 4], max_new_tokens=3).token_ids)"
    )
    command = [sys.executable, "-c", program, mixtral.path, site]
    output = subprocess.check_output(command, cwd=site)
    assert json.loads(output) == mixtral.greedy([3, 4], 3)
