"""Runs the README's first example, installed from a wheel and from a git URL."""

import pathlib
import re
import subprocess
import sys
import tempfile

ROOT = pathlib.Path(__file__).resolve().parents[1]
example = re.search(
    r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL
)[1]
example += """
import pathlib, sys
package = pathlib.Path(jinit.__file__).resolve().parent
assert package.is_relative_to(pathlib.Path(sys.prefix).resolve()), package
assert (package / "py.typed").exists()
"""

with tempfile.TemporaryDirectory() as folder:
    python = f"{folder}/venv/bin/python"

    def run(*command):
        subprocess.run(command, cwd=folder, check=True)

    run(sys.executable, "-m", "venv", "venv")
    run(python, "-m", "pip", "wheel", "--quiet", "--no-deps", ROOT)
    (wheel,) = pathlib.Path(folder).glob("*.whl")
    for source in (wheel, f"git+{ROOT.as_uri()}"):
        run(python, "-m", "pip", "install", "--quiet", source)
        run(python, "-c", example)
        run(python, "-m", "pip", "uninstall", "--quiet", "--yes", "jinit")
        print(f"Installed from {source}, the first example runs.")
