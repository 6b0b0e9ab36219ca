"""Execute the tutorials, each in a temporary folder, and stop at the first error."""

import argparse
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient


def run(path: Path, save: bool) -> None:
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        NotebookClient(notebook, timeout=600, record_timing=False, coalesce_streams=True).execute(cwd=folder)
    if save:
        for cell in notebook.cells:
            if "outputs" in cell:  # progress bars go to stderr, and only on a slow machine
                for output in (output for output in cell.outputs if output.get("name") == "stderr"):
                    print(f"Left out of {path.name}: {output.text}")
                cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
        nbformat.write(notebook, path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, help="by default, all of them")
    parser.add_argument("--save", action="store_true", help="write the new outputs into the notebooks")
    arguments = parser.parse_args()
    for path in arguments.notebooks or sorted(Path(__file__).parent.glob("*.ipynb")):
        print(path.name, flush=True)
        run(path, arguments.save)
