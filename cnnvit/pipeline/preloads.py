"""What is worth doing once for all the notebooks of a kind: modules to import, and calls to make.

Whatever a training kernel holds counts in its run's peak memory, so TORCH has no more than that.
"""

import io

JUPYTER = (
    *("papermill", f"{__name__}:compile_validator", "threadpoolctl", "ipykernel.kernelapp"),
    *("ipykernel.debugger", "ipykernel.ipkernel", "ipykernel.zmqshell", "IPython.core.oinspect"),
    *("IPython.core.completer", "IPython.core.completerlib", "IPython.core.debugger", "sqlite3"),
    "IPython.extensions.storemagic",
)
TORCH = (
    *(*JUPYTER, "cnnvit.api.studies", "torch._dynamo", "cnnvit.report.figures.curves"),
    "cnnvit.records.provenance:training_fingerprint",
)
SCREEN = (*TORCH, "cnnvit.api.screen", "cnnvit.training.linear", "timm")
REPORT = (
    *(*JUPYTER, "cnnvit.report.report", "matplotlib.backends.backend_pdf"),
    *("pandas.io.formats.style", "tabulate", f"{__name__}:rehearse_drawing"),
)


def compile_validator() -> None:
    import nbformat

    nbformat.validate(nbformat.v4.new_notebook())


def rehearse_drawing() -> None:
    """The first figure finds the fonts, and imports what writes them."""
    from cnnvit.report.style import panels, theme

    with theme():
        figure, _ = panels(1, 1)
    figure.png()
    figure.savefig(io.BytesIO(), format="pdf")
