"""Executes the notebooks in a real kernel.

As a script, this installs the project with the segment notebook's own cell and checks that
notebook's results. It needs only nbclient, ipykernel, NumPy and Pillow.
"""

import base64
import io
import os
import re
from pathlib import Path

import nbclient
import nbformat
from PIL import Image

ROOT = Path(__file__).parents[2]


def read_notebook(name):
    return nbformat.read(ROOT / "colab" / f"{name}.ipynb", as_version=4)


def execute_notebook(name, directory, *, install=False, setup_code=""):
    """Returns the printed text, the displayed images and each score table's mean mIoU.

    `directory` contains the dataset `camvid`. `setup_code` runs before the first cell.
    """
    notebook = read_notebook(name)
    notebook.cells = [cell for cell in notebook.cells if install or cell.id != "install"]
    # Colab's kernel imports these before the first cell.
    notebook.cells.insert(0, nbformat.v4.new_code_cell(f"import numpy, PIL.Image\n{setup_code}"))
    variables = {"OVS_DATA_ROOT": str(directory), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    nbclient.NotebookClient(notebook, timeout=900).execute(
        cwd=directory, env=os.environ | variables
    )
    outputs = [x for cell in notebook.cells for x in cell.get("outputs", ())]
    stderr = "".join(x.text for x in outputs if x.get("name") == "stderr")
    assert "Warning" not in stderr, stderr
    displayed = [x.data for x in outputs if "data" in x]
    files = (base64.b64decode(x["image/png"]) for x in displayed if "image/png" in x)
    tables = "".join(x.get("text/html", "") for x in displayed)
    return (
        "".join(x.text for x in outputs if x.get("name") == "stdout"),
        [Image.open(io.BytesIO(file)) for file in files],
        [float(x) for x in re.findall(r"images\)</th><th>([\d.]+)", tables)],
    )


def check_segment_notebook(directory, *, install=False):
    image = Image.open(ROOT / "examples" / "astronaut.jpg")
    (image_directory := directory / "camvid" / "val" / "images").mkdir(parents=True)
    image.save(image_directory / "00.png")
    text, images, _ = execute_notebook("segment", directory, install=install)
    assert 25 < float(re.search(r"person +([\d.]+)%", text)[1]) < 70, text
    assert [x.width for x in images] == [image.width] * 2


if __name__ == "__main__":
    check_segment_notebook(Path.cwd(), install=True)
